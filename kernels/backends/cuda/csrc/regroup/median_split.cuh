// One level of the regrouping tree. A CTA takes one run of blocks, finds the principal component of a sample of its
// sketches, and partitions its tokens at their median along it. Four lanes share a sketch.
#pragma once
#include "regroup/params.cuh"

constexpr int BINS = 256;
constexpr int BINS_PER_STDDEV = 64;

DEV int dot_int8x16(const uint4& a, const uint4& b) {
  int sum;
  asm("{.reg .s32 s;"
      " dp4a.s32.s32 s, %1, %5, 0;"
      " dp4a.s32.s32 s, %2, %6, s;"
      " dp4a.s32.s32 s, %3, %7, s;"
      " dp4a.s32.s32 %0, %4, %8, s;}"
      : "=r"(sum)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w));
  return sum;
}

// Two lanes add up their first 2 x HALF elements, and each keeps one half of the sums.
template <int HALF>
DEV void reduce_scatter_step(float (&x)[LANE_PROBES]) {
  const bool upper = threadIdx.x & 2 * HALF;
  UNROLL
  for (int i = 0; i < HALF; i++) {
    const float low = x[i];
    const float high = x[i + HALF];
    x[i] = (upper ? high : low) + __shfl_xor_sync(FULL_MASK, upper ? low : high, 2 * HALF);
  }
}

// Sums x over the CTA's sketches.
template <int WARPS>
DEV void block_reduce_sum(float (&x)[LANE_PROBES]) {
  __shared__ float warp_sums[WARPS][PROBES];
  __shared__ __align__(16) float sums[PROBES];
  const int lane = threadIdx.x % 32;
  // Each step halves what a lane holds: 14 shuffles instead of 48.
  reduce_scatter_step<8>(x);
  reduce_scatter_step<4>(x);
  reduce_scatter_step<2>(x);
  UNROLL
  for (int i = 0; i < 2; i++)
    warp_sums[threadIdx.x / 32][lane % 4 * LANE_PROBES + lane / 4 * 2 + i] = x[i];
  __syncthreads();
  if (threadIdx.x < PROBES) {
    float sum = 0;
    UNROLL
    for (int w = 0; w < WARPS; w++)
      sum += warp_sums[w][threadIdx.x];
    sums[threadIdx.x] = sum;
  }
  __syncthreads();
  UNROLL
  for (int i = 0; i < LANE_PROBES; i++)
    x[i] = sums[lane % 4 * LANE_PROBES + i];
}

DEV float dot(const float (&a)[LANE_PROBES], const float (&b)[LANE_PROBES]) {
  float sum = 0;
  UNROLL
  for (int i = 0; i < LANE_PROBES; i++)
    sum = fmaf(a[i], b[i], sum);
  return warp_reduce<1, 4>(sum, Sum());
}

// Maps a sketch to one of BINS places along a direction.
struct Projection {
  uint4 direction;
  float slope;
  float offset;

  DEV int bin(const uint4& sketch) const {
    const float projected = warp_reduce<1, 4>((float)dot_int8x16(sketch, direction), Sum());
    return fminf(fmaxf(fmaf(projected, slope, offset), 0), BINS - 1);
  }
};

template <int THREADS, int ROWS>
DEV Projection principal_component(const uint4 (&sample)[ROWS]) {
  constexpr float INV_SAMPLES = 4.f / (THREADS * ROWS);
  __shared__ float mean[PROBES];
  const int t = threadIdx.x % 4;

  // Subtract the sample's mean. Until the iteration starts, `direction` holds its sum.
  float x[ROWS][LANE_PROBES];
  float direction[LANE_PROBES] = {};
  UNROLL
  for (int r = 0; r < ROWS; r++) {
    const u32 words[4] = {sample[r].x, sample[r].y, sample[r].z, sample[r].w};
    UNROLL
    for (int i = 0; i < LANE_PROBES; i++) {
      x[r][i] = (signed char)(words[i / 4] >> i % 4 * 8);
      direction[i] += x[r][i];
    }
  }
  block_reduce_sum<THREADS / 32>(direction);
  UNROLL
  for (int i = 0; i < LANE_PROBES; i++) {
    if (threadIdx.x < 4) mean[t * LANE_PROBES + i] = direction[i] * INV_SAMPLES;
    UNROLL
    for (int r = 0; r < ROWS; r++)
      x[r][i] -= direction[i] * INV_SAMPLES;
  }

  // Power iteration, starting from the sketches that lie farthest out.
  float projected[ROWS];
  float variance;
  UNROLL
  for (int r = 0; r < ROWS; r++)
    projected[r] = dot(x[r], x[r]) * (__popc(threadIdx.x / 4 * ROWS + r) % 2 ? 1 : -1);
  _Pragma("unroll 1")
  for (int step = 0; step <= POWER_STEPS; step++) {
    UNROLL
    for (int i = 0; i < LANE_PROBES; i++) {
      direction[i] = 0;
      UNROLL
      for (int r = 0; r < ROWS; r++)
        direction[i] = fmaf(projected[r], x[r][i], direction[i]);
    }
    block_reduce_sum<THREADS / 32>(direction);
    const float inv_norm = rsqrtf(dot(direction, direction) + 1e-20f);
    variance = INV_SAMPLES / inv_norm;
    UNROLL
    for (int i = 0; i < LANE_PROBES; i++)
      direction[i] *= inv_norm;
    UNROLL
    for (int r = 0; r < ROWS; r++)
      projected[r] = dot(x[r], direction);
  }

  // Round the direction to INT8, and put the mean in the middle bin.
  float projected_mean = 0;
  UNROLL
  for (int i = 0; i < LANE_PROBES; i++) {
    const float probe_mean = mean[t * LANE_PROBES + i];
    direction[i] = rintf(127 * direction[i]);
    projected_mean = fmaf(probe_mean, direction[i], projected_mean);
  }
  const float slope = BINS_PER_STDDEV / 127.f * rsqrtf(variance);
  const uint4 packed = {pack_int8x4_sat(direction), pack_int8x4_sat(direction + 4), pack_int8x4_sat(direction + 8),
                        pack_int8x4_sat(direction + 12)};
  return {packed, slope, BINS / 2 - slope * warp_reduce<1, 4>(projected_mean, Sum())};
}

template <int THREADS, int SAMPLE_ROWS>
DEV void median_split(const RegroupParams& params) {
  static_assert(THREADS % 32 == 0 && THREADS >= PROBES && THREADS <= 1024, "a split's threads must be 2 to 32 warps");
  constexpr int WARPS = THREADS / 32;
  constexpr int IN_FLIGHT = 8;
  __shared__ int histogram[BINS];
  __shared__ int warp_below[WARPS];
  __shared__ int warp_tied[WARPS];
  const BlockIndex at(params, params.shared_order);
  const RegroupOperand& operand = params.operands[at.operand];
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;

  // Step 1: descend the tree to this CTA's run of blocks.
  int low = 0;
  int high = ceil_div(operand.free_tokens, operand.block_size);
  for (int bit = params.level - 1; bit >= 0; bit--) {
    if (at.index >> bit & 1) {
      low = (low + high) / 2;
    } else {
      high = (low + high) / 2;
    }
  }
  const int first = low * operand.block_size;
  const int count = min(high * operand.block_size, operand.free_tokens) - first;
  const int left_size = (high - low) / 2 * operand.block_size;
  const int* src = operand.orders + params.level % 2 * at.order_size + at.first_token;
  int* dst = operand.orders + (params.level + 1) % 2 * at.order_size + at.first_token;
  const auto token = [&](int n) { return __ldg(src + operand.free_token(first + n)); };
  if (left_size == 0) {
    for (int n = threadIdx.x; n < count; n += THREADS)
      dst[operand.free_token(first + n)] = token(n);
    return;
  }
  const auto load_sketch = [&](int of_token) {
    return __ldg(operand.sketches + 4 * (at.first_token + of_token) + lane % 4);
  };

  // Step 2: find the direction to split along.
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
    histogram[bin] = 0;
  uint4 sample[SAMPLE_ROWS];
  UNROLL
  for (int r = 0; r < SAMPLE_ROWS; r++)
    sample[r] = load_sketch(token(sample_index(threadIdx.x / 4 * SAMPLE_ROWS + r, count)));
  const Projection projection = principal_component<THREADS>(sample);

  // Step 3: bin every token along it. Each warp keeps to one range of the tokens.
  const int warp_tokens = ceil_div(count, 32 * WARPS) * 32;
  const int begin = warp * warp_tokens;
  const int end = min(begin + warp_tokens, count);
  u16* bins = operand.bins + at.first_token + first;
  _Pragma("unroll 1")
  for (int start = begin; start < end; start += 8 * IN_FLIGHT) {
    int tokens[IN_FLIGHT / 4];
    uint4 sketches[IN_FLIGHT];
    UNROLL
    for (int i = 0; i < IN_FLIGHT / 4; i++)
      tokens[i] = token(min(start + 32 * i + lane, end - 1));
    UNROLL
    for (int i = 0; i < IN_FLIGHT; i++)
      sketches[i] = load_sketch(__shfl_sync(FULL_MASK, tokens[i / 4], i % 4, 4));
    UNROLL
    for (int i = 0; i < IN_FLIGHT / 4; i++) {
      int own_bin;
      UNROLL
      for (int j = 0; j < 4; j++) {
        const int bin = projection.bin(sketches[4 * i + j]);
        if (j == 0 || j == lane % 4) own_bin = bin;
      }
      const int n = start + 32 * i + lane;
      if (n < end) {
        bins[n] = own_bin;
        atomicAdd(histogram + own_bin, 1);
      }
    }
  }
  __syncthreads();

  // Step 4: find the median's bin and the tokens below it, by a coarse and then a fine scan of the histogram.
  int median = 0;
  int below = 0;
  for (int width = BINS / 32; width; width /= BINS / 32) {
    int own = 0;
    for (int i = 0; i < width; i++)
      own += median + lane * width + i < BINS ? histogram[median + lane * width + i] : 0;
    int inclusive = own;
    UNROLL
    for (int step = 1; step < 32; step *= 2) {
      const int earlier = __shfl_up_sync(FULL_MASK, inclusive, step);
      if (lane >= step) inclusive += earlier;
    }
    const int found = __ffs(__ballot_sync(FULL_MASK, below + inclusive > left_size)) - 1;
    median += found * width;
    below += __shfl_sync(FULL_MASK, inclusive - own, found);
  }

  // Step 5: count each warp's tokens below and in that bin.
  int own_below = 0;
  int own_tied = 0;
  _Pragma("unroll 4")
  for (int n = begin + lane; n < end; n += 32) {
    own_below += bins[n] < median;
    own_tied += bins[n] == median;
  }
  own_below = __reduce_add_sync(FULL_MASK, own_below);
  own_tied = __reduce_add_sync(FULL_MASK, own_tied);
  if (lane == 0) {
    warp_below[warp] = own_below;
    warp_tied[warp] = own_tied;
  }
  __syncthreads();

  // Step 6: a stable partition. The median's bin is divided by position, so that the left half gets whole blocks.
  int below_before = __reduce_add_sync(FULL_MASK, lane < warp ? warp_below[lane] : 0);
  int tied_before = __reduce_add_sync(FULL_MASK, lane < warp ? warp_tied[lane] : 0);
  const u32 earlier_lanes = (1u << lane) - 1;
  _Pragma("unroll 1")
  for (int start = begin; start < end; start += 4 * 32) {
    int own_bins[4];
    int tokens[4];
    UNROLL
    for (int i = 0; i < 4; i++) {
      const int n = start + 32 * i + lane;
      own_bins[i] = n < end ? bins[n] : BINS;
      tokens[i] = token(min(n, end - 1));
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
      const int n = start + 32 * i + lane;
      const int bin = own_bins[i];
      const u32 below_lanes = __ballot_sync(FULL_MASK, bin < median);
      const u32 tied_lanes = __ballot_sync(FULL_MASK, bin == median);
      const int tie_rank = tied_before + __popc(tied_lanes & earlier_lanes);
      const int left_before = below_before + __popc(below_lanes & earlier_lanes) + min(tie_rank, left_size - below);
      const bool goes_left = bin < median || (bin == median && tie_rank < left_size - below);
      if (n < end) dst[operand.free_token(first + (goes_left ? left_before : left_size + n - left_before))] = tokens[i];
      below_before += __popc(below_lanes);
      tied_before += __popc(tied_lanes);
    }
  }
}

// The first levels have few runs, so each gets as many threads as it can.
KERNEL(LONG_SPLIT_THREADS)
void split_long_runs(const __grid_constant__ RegroupParams params) { median_split<LONG_SPLIT_THREADS, 1>(params); }

KERNEL(SHORT_SPLIT_THREADS, 4)
void split_short_runs(const __grid_constant__ RegroupParams params) { median_split<SHORT_SPLIT_THREADS, 4>(params); }
