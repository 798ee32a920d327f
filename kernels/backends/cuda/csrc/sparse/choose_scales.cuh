// Sets the means and scales that all of a head's units share, and resets what later kernels count in.
// A CTA takes a key head, and a thread a channel.
#pragma once
#include "sparse/params.cuh"

KERNEL(HEAD_DIM)
void choose_scales(const __grid_constant__ SparseParams params) {
  const int channel = threadIdx.x;
  const HeadSample& sample = params.samples[blockIdx.x];
  const KvRange* ranges = params.ranges + (i64)blockIdx.x * params.exact_splits;
  float k_scale = 0;
  float highest = -HUGE_FLOAT;
  float negated_lowest = -HUGE_FLOAT;
  float quietest = HUGE_FLOAT;
  _Pragma("unroll 16")
  for (int split = 0; split < params.exact_splits; split++) {
    const float high = __ldg(ranges[split].v_highest + channel);
    const float negated_low = -__ldg(ranges[split].v_lowest + channel);
    k_scale = max_or_nan(k_scale, __ldg(&ranges[split].k_scale));
    highest = max_or_nan(highest, high);
    negated_lowest = max_or_nan(negated_lowest, negated_low);
    quietest = fminf(quietest, fmaxf(high, negated_low));
  }

  // An outlier in the sample gives a mean that would drown the other values.
  const float sample_mean = element(sample.v_mean[channel / 8], channel % 8);
  const float v_mean = fabsf(sample_mean) / 2 <= quietest ? sample_mean : 0;
  const float amax = max_or_nan(max_or_nan(highest - v_mean, negated_lowest + v_mean), 1e-30f);
  ChannelStats& stats = params.base.channel_stats[blockIdx.x];
  stats.k_mean[channel] = ((const u16*)sample.of_keys.mean)[channel];
  stats.v_mean[channel] = v_mean;
  stats.v_offset[channel] = v_mean;
  // Both are NaN unless the values are finite.
  stats.v_scale[channel] = fmaf(amax, 0.f, amax / V_MAX);
  if (channel == 0) stats.k_scale = k_scale;

  const int group_size = params.base.heads / params.base.key_heads;
  const i64 first_head = (i64)blockIdx.x * group_size;
  for (int i = threadIdx.x; i < group_size * 2 * MERIT_BINS; i += HEAD_DIM)
    params.merit_histograms[first_head * 2 * MERIT_BINS + i] = 0;
  for (int i = threadIdx.x; i < group_size; i += HEAD_DIM)
    params.states[first_head + i] = {0, params.share, 0, 1};
  if (blockIdx.x == 0 && threadIdx.x < ROUNDS + 2) params.work_counters[threadIdx.x] = 0;
}
