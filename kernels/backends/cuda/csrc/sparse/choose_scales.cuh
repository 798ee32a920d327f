// Sets the means and scales that all of a head's units share, and resets what later kernels count in.
// A CTA takes a key head, and its first threads a channel each.
#pragma once
#include "sparse/loud_tokens.cuh"

struct ChannelRange {
  float mean;
  float highest = -HUGE_FLOAT;
  float negated_lowest = -HUGE_FLOAT;

  DEV void widen(float high, float negated_low) {
    highest = max_or_nan(highest, high);
    negated_lowest = max_or_nan(negated_lowest, negated_low);
  }
};

DEV ChannelRange range_of_all_values(const SparseParams& params, int channel) {
  const ValueRange* ranges = params.ranges + (i64)blockIdx.x * params.exact_splits;
  ChannelRange range;
  float quietest = HUGE_FLOAT;
  _Pragma("unroll 16")
  for (int split = 0; split < params.exact_splits; split++) {
    const float high = __ldg(ranges[split].highest + channel);
    const float negated_low = -__ldg(ranges[split].lowest + channel);
    range.widen(high, negated_low);
    quietest = fminf(quietest, fmaxf(high, negated_low));
  }
  // A run of large values in the sample gives a mean that would drown the others.
  const float sample_mean = element(params.samples[blockIdx.x].v_mean[channel / 8], channel % 8);
  range.mean = fabsf(sample_mean) / 2 <= quietest ? sample_mean : 0;
  return range;
}

// The whole CTA reads V again, because the ranges and the sample's mean have the loud values in them.
DEV ChannelRange range_of_quiet_values(const SparseParams& params, const LoudSearch& search) {
  constexpr int ROW_STRIDE = SCALE_THREADS / ROW_CHUNKS;
  __shared__ Chunk highest[SCALE_WARPS][ROW_CHUNKS], lowest[SCALE_WARPS][ROW_CHUNKS];
  __shared__ float sums[SCALE_WARPS][HEAD_DIM];
  __shared__ float counts[SCALE_WARPS];
  const Params& base = params.base;
  const int batch = blockIdx.x / base.key_heads;
  const int head = blockIdx.x % base.key_heads;
  const int chunk = threadIdx.x % ROW_CHUNKS;
  Chunk high, low;
  float sum[8] = {};
  float count = 0;
  UNROLL
  for (int i = 0; i < 4; i++) {
    high.pair[i] = INFINITIES_X2 | 0x80008000;
    low.pair[i] = INFINITIES_X2;
  }

  _Pragma("unroll 4")
  for (int token = threadIdx.x / ROW_CHUNKS; token < base.keys.tokens; token += ROW_STRIDE) {
    const Chunk v = load_chunk(base.v.row(batch, head, token), chunk, base.row_chunks);
    const float bias = base.key_bias.data ? __ldg((const float*)base.key_bias.row(batch, head, token)) : 0;
    if (search.is_loud({__ldg(search.loudness + token)}) || bias == MINUS_INFINITY) continue;
    count++;
    UNROLL
    for (int i = 0; i < 4; i++) {
      high.pair[i] = max_x2(high.pair[i], v.pair[i]);
      low.pair[i] = min_x2(low.pair[i], v.pair[i]);
    }
    UNROLL
    for (int i = 0; i < 8; i++)
      sum[i] += element(v, i);
  }

  const int warp = threadIdx.x / 32;
  UNROLL
  for (int i = 0; i < 4; i++) {
    high.pair[i] = warp_reduce<ROW_CHUNKS, 32>(high.pair[i], [](u32 a, u32 b) { return max_x2(a, b); });
    low.pair[i] = warp_reduce<ROW_CHUNKS, 32>(low.pair[i], [](u32 a, u32 b) { return min_x2(a, b); });
  }
  UNROLL
  for (int i = 0; i < 8; i++)
    sum[i] = warp_reduce<ROW_CHUNKS, 32>(sum[i], Sum());
  count = warp_reduce<ROW_CHUNKS, 32>(count, Sum());
  if (threadIdx.x % 32 < ROW_CHUNKS) {
    highest[warp][chunk] = high;
    lowest[warp][chunk] = low;
    UNROLL
    for (int i = 0; i < 8; i++)
      sums[warp][8 * chunk + i] = sum[i];
    if (chunk == 0) counts[warp] = count;
  }
  __syncthreads();

  const int channel = threadIdx.x % HEAD_DIM;
  ChannelRange range;
  float total = 0;
  float total_count = 0;
  for (int w = 0; w < SCALE_WARPS; w++) {
    range.widen(element(highest[w][channel / 8], channel % 8), -element(lowest[w][channel / 8], channel % 8));
    total += sums[w][channel];
    total_count += counts[w];
  }
  range.mean = total / fmaxf(total_count, 1);
  return range;
}

// The root mean square of the sampled queries' lengths.
DEV float query_norm(const HeadSample& sample) {
  float sum = 0;
  UNROLL
  for (int i = 0; i < PROBES * ROW_CHUNKS / 32; i++) {
    const Chunk chunk = load_chunk((const char*)sample.queries, 32 * i + threadIdx.x % 32, PROBES * ROW_CHUNKS);
    UNROLL
    for (int j = 0; j < 8; j++)
      sum = fmaf(element(chunk, j), element(chunk, j), sum);
  }
  return sqrtf(warp_reduce<1, 32>(sum, Sum()) / PROBES);
}

// Whether the head attends so much to each token's neighbours that no order would beat the given one.
DEV bool is_local(const SparseParams& params, i64 head_index) {
  const AttentionRow* rows = params.exact_rows + head_index * params.num_exact_rows;
  float near = 0;
  float others = 0;
  for (int i = threadIdx.x % 32; i < params.num_exact_rows; i += 32) {
    // fmaxf drops the rows that are NaN.
    near += fmaxf(rows[i].near_share, 0);
    others += fmaxf(1 - rows[i].own_share, 0);
  }
  return warp_reduce<1, 32>(near, Sum()) > LOCAL_SHARE * warp_reduce<1, 32>(others, Sum());
}

DEV HeadState first_state(const SparseParams& params, int head_index) {
  if (!params.head_shares.data) return {0, params.share, 0, 0, 1};
  const int heads = params.base.heads;
  const float given = *(const float*)params.head_shares.row(head_index / heads, head_index % heads, 0);
  if (params.max_error && given > fmaxf(MAX_SPARSE_SHARE, params.share)) {
    return {0, 1, AIMED_ERROR * params.max_error * pow_fast(DENSE_DECAY * given, ERROR_EXPONENT), 1, 0};
  }
  const float units = fminf(fmaxf(given * params.routed_units(), TILE_UNITS), params.max_block_units);
  return {0, units / max(params.routed_units(), 1), 0, 0, 1};
}

KERNEL(SCALE_THREADS)
void choose_scales(const __grid_constant__ SparseParams params) {
  wait_for_earlier_kernels();
  __shared__ float scaled_query_norm;
  const int group_size = params.base.heads / params.base.key_heads;
  const i64 first_head = (i64)blockIdx.x * group_size;
  HeadSample& sample = params.samples[blockIdx.x];
  const int channel = threadIdx.x;
  ChannelRange range;
  if (channel < HEAD_DIM) range = range_of_all_values(params, channel);
  if (warp_index() == SCALE_WARPS - 1) sample.keeps_order = params.shared_order && is_local(params, first_head);
  if (warp_index() == SCALE_WARPS - 2) scaled_query_norm = query_norm(sample) * fabsf(params.base.scale);
  const LoudSearch search(params, params.loud_tokens[blockIdx.x]);
  const bool is_crowded = search.is_crowded(scaled_query_norm);
  if (is_crowded) params.loud_tokens[blockIdx.x].list.count = 0;
  if (search.has_loud_values) range = range_of_quiet_values(params, search);

  if (channel < HEAD_DIM) {
    const float amax = max_or_nan(max_or_nan(range.highest - range.mean, range.negated_lowest + range.mean), 1e-30f);
    ChannelStats& stats = params.base.channel_stats[blockIdx.x];
    stats.k_mean[channel] = ((const u16*)sample.of_keys.mean)[channel];
    stats.v_mean[channel] = range.mean;
    stats.v_offset[channel] = range.mean;
    // Both scales are NaN unless the values are finite.
    stats.v_scale[channel] = fmaf(amax, 0.f, amax / V_MAX);
    if (channel == 0) stats.k_scale = max_or_nan(search.loudest_left.k_scale(), 1e-32f);
  }

  for (int i = threadIdx.x; i < group_size * ODD_ROWS; i += SCALE_THREADS)
    params.odd_rows[first_head * ODD_ROWS + i] = 0;
  for (int i = threadIdx.x; i < group_size * 2 * MERIT_BINS; i += SCALE_THREADS)
    params.merit_histograms[first_head * 2 * MERIT_BINS + i] = 0;
  for (int i = threadIdx.x; i < group_size; i += SCALE_THREADS)
    params.states[first_head + i] = is_crowded ? HeadState{0, 1, 0, 1, 1, 1} : first_state(params, first_head + i);
  if (blockIdx.x == 0 && threadIdx.x < ROUNDS + 2) params.work_counters[threadIdx.x] = 0;
}
