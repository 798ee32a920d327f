// One level of the regrouping tree. A thread block takes one run of blocks, finds the main direction of a sample of
// its sketches, and parts its tokens at their median along it. Four lanes share a sketch.
#pragma once
#include "sketch.cuh"

constexpr int POWER_STEPS = 4, BINS = 256, BINS_PER_DEVIATION = 64;

DEV int dot_of_bytes(const uint4& a, const uint4& b) {
  int sum;
  asm("{.reg .s32 s; dp4a.s32.s32 s, %1, %5, 0; dp4a.s32.s32 s, %2, %6, s; dp4a.s32.s32 s, %3, %7, s; dp4a.s32.s32 %0, %4, %8, s;}"
      : "=r"(sum) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w));
  return sum;
}

template <int HALF> DEV void exchange_halves(float (&x)[LANE_PROBES]) {
  const bool upper = threadIdx.x & 2 * HALF;
  UNROLL for (int i = 0; i < HALF; i++) {
    const float low = x[i], high = x[i + HALF];
    x[i] = (upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, upper ? low : high, 2 * HALF);
  }
}

// Sums x over the block's sketches.
template <int WARPS> DEV void sum_over_block(float (&x)[LANE_PROBES]) {
  __shared__ float of_warp[WARPS][PROBES];
  __shared__ __align__(16) float totals[PROBES];
  const int lane = threadIdx.x % 32;
  // Each exchange halves what a lane holds: 14 shuffles instead of 48.
  exchange_halves<8>(x), exchange_halves<4>(x), exchange_halves<2>(x);
  UNROLL for (int i = 0; i < 2; i++) of_warp[threadIdx.x / 32][lane % 4 * LANE_PROBES + lane / 4 * 2 + i] = x[i];
  __syncthreads();
  if (threadIdx.x < PROBES) {
    float total = 0;
    UNROLL for (int w = 0; w < WARPS; w++) total += of_warp[w][threadIdx.x];
    totals[threadIdx.x] = total;
  }
  __syncthreads();
  UNROLL for (int i = 0; i < LANE_PROBES; i++) x[i] = totals[lane % 4 * LANE_PROBES + i];
}

DEV float dot(const float (&a)[LANE_PROBES], const float (&b)[LANE_PROBES]) {
  float sum = 0;
  UNROLL for (int i = 0; i < LANE_PROBES; i++) sum = fmaf(a[i], b[i], sum);
  return across_lanes<1, 4>(sum, Sum());
}

// Maps a sketch to one of BINS places along a direction.
struct Ruler {
  uint4 direction;
  float slope, offset;
  DEV int bin(const uint4& sketch) const {
    const float along = across_lanes<1, 4>((float)dot_of_bytes(sketch, direction), Sum());
    return fminf(fmaxf(fmaf(along, slope, offset), 0), BINS - 1);
  }
};

template <int THREADS, int ROWS> DEV Ruler main_direction(const uint4 (&sample)[ROWS]) {
  constexpr float SHARE = 4.f / (THREADS * ROWS);
  __shared__ float mean[PROBES];
  const int t = threadIdx.x % 4;
  float x[ROWS][LANE_PROBES], direction[LANE_PROBES] = {};
  UNROLL for (int r = 0; r < ROWS; r++) {
    const u32 words[4] = {sample[r].x, sample[r].y, sample[r].z, sample[r].w};
    UNROLL for (int i = 0; i < LANE_PROBES; i++) direction[i] += x[r][i] = (signed char)(words[i / 4] >> i % 4 * 8);
  }
  sum_over_block<THREADS / 32>(direction);
  UNROLL for (int i = 0; i < LANE_PROBES; i++) {
    if (threadIdx.x < 4) mean[t * LANE_PROBES + i] = direction[i] * SHARE;
    UNROLL for (int r = 0; r < ROWS; r++) x[r][i] -= direction[i] * SHARE;
  }

  // The search starts from the sketches that lie farthest out.
  float along[ROWS], variance;
  UNROLL for (int r = 0; r < ROWS; r++) along[r] = dot(x[r], x[r]) * (__popc(threadIdx.x / 4 * ROWS + r) % 2 ? 1 : -1);
  _Pragma("unroll 1") for (int step = 0; step <= POWER_STEPS; step++) {
    UNROLL for (int i = 0; i < LANE_PROBES; i++) {
      direction[i] = 0;
      UNROLL for (int r = 0; r < ROWS; r++) direction[i] = fmaf(along[r], x[r][i], direction[i]);
    }
    sum_over_block<THREADS / 32>(direction);
    const float inverse = rsqrtf(dot(direction, direction) + 1e-20f);
    variance = SHARE / inverse;
    UNROLL for (int i = 0; i < LANE_PROBES; i++) direction[i] *= inverse;
    UNROLL for (int r = 0; r < ROWS; r++) along[r] = dot(x[r], direction);
  }

  float centre = 0;
  UNROLL for (int i = 0; i < LANE_PROBES; i++) centre = fmaf(mean[t * LANE_PROBES + i], direction[i] = rintf(127 * direction[i]), centre);
  const float slope = BINS_PER_DEVIATION / 127.f * rsqrtf(variance);
  return {{saturated_bytes(direction), saturated_bytes(direction + 4), saturated_bytes(direction + 8), saturated_bytes(direction + 12)},
          slope, BINS / 2 - slope * across_lanes<1, 4>(centre, Sum())};
}

template <int THREADS, int SAMPLE_ROWS> DEV void split(const RegroupJob& job) {
  constexpr int WARPS = THREADS / 32, IN_FLIGHT = 8;
  __shared__ int histogram[BINS], under_in[WARPS], tied_in[WARPS];
  const Part at(job, job.one_order);
  const Side& side = job.sides[at.side];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int low = 0, high = ceil_div(side.free_tokens, side.block_size);
  for (int bit = job.level - 1; bit >= 0; bit--) (at.index >> bit & 1 ? low : high) = (low + high) / 2;
  const int first = low * side.block_size, count = min(high * side.block_size, side.free_tokens) - first;
  const int wanted = (high - low) / 2 * side.block_size;
  const int* source = side.orders + job.level % 2 * at.order_size + at.first_token;
  int* target = side.orders + (job.level + 1) % 2 * at.order_size + at.first_token;
  const auto token = [&](int n) { return __ldg(source + side.free_token(first + n)); };
  if (wanted == 0) {
    for (int n = threadIdx.x; n < count; n += THREADS) target[side.free_token(first + n)] = token(n);
    return;
  }
  const auto sketch = [&](int of_token) { return __ldg(side.sketches + 4 * (at.first_token + of_token) + lane % 4); };

  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) histogram[bin] = 0;
  uint4 sample[SAMPLE_ROWS];
  UNROLL for (int r = 0; r < SAMPLE_ROWS; r++) sample[r] = sketch(token(spread(threadIdx.x / 4 * SAMPLE_ROWS + r, count)));
  const Ruler ruler = main_direction<THREADS>(sample);

  // Each warp keeps to one stretch of the tokens.
  const int stretch = ceil_div(count, 32 * WARPS) * 32, begin = warp * stretch, end = min(begin + stretch, count);
  u16* bins = side.bins + at.first_token + first;
  _Pragma("unroll 1") for (int start = begin; start < end; start += 8 * IN_FLIGHT) {
    int tokens[IN_FLIGHT / 4];
    uint4 sketches[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT / 4; i++) tokens[i] = token(min(start + 32 * i + lane, end - 1));
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) sketches[i] = sketch(__shfl_sync(WHOLE_WARP, tokens[i / 4], i % 4, 4));
    UNROLL for (int i = 0; i < IN_FLIGHT / 4; i++) {
      int own_bin;
      UNROLL for (int j = 0; j < 4; j++)
        if (const int bin = ruler.bin(sketches[4 * i + j]); j == 0 || j == lane % 4) own_bin = bin;
      if (const int n = start + 32 * i + lane; n < end) bins[n] = own_bin, atomicAdd(histogram + own_bin, 1);
    }
  }
  __syncthreads();

  // The median's bin is parted by position, so that the first half gets whole blocks.
  int median = 0, under = 0;
  for (int width = BINS / 32; width; width /= BINS / 32) {
    int own = 0;
    for (int i = 0; i < width; i++) own += median + lane * width + i < BINS ? histogram[median + lane * width + i] : 0;
    int through = own;
    UNROLL for (int step = 1; step < 32; step *= 2)
      if (const int earlier = __shfl_up_sync(WHOLE_WARP, through, step); lane >= step) through += earlier;
    const int found = __ffs(__ballot_sync(WHOLE_WARP, under + through > wanted)) - 1;
    median += found * width, under += __shfl_sync(WHOLE_WARP, through - own, found);
  }
  int own_under = 0, own_tied = 0;
  _Pragma("unroll 4") for (int n = begin + lane; n < end; n += 32) own_under += bins[n] < median, own_tied += bins[n] == median;
  own_under = __reduce_add_sync(WHOLE_WARP, own_under), own_tied = __reduce_add_sync(WHOLE_WARP, own_tied);
  if (lane == 0) under_in[warp] = own_under, tied_in[warp] = own_tied;
  __syncthreads();

  int under_before = __reduce_add_sync(WHOLE_WARP, lane < warp ? under_in[lane] : 0);
  int tied_before = __reduce_add_sync(WHOLE_WARP, lane < warp ? tied_in[lane] : 0);
  const u32 earlier_lanes = (1u << lane) - 1;
  _Pragma("unroll 1") for (int start = begin; start < end; start += 4 * 32) {
    int own_bins[4], tokens[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const int n = start + 32 * i + lane;
      own_bins[i] = n < end ? bins[n] : BINS, tokens[i] = token(min(n, end - 1));
    }
    UNROLL for (int i = 0; i < 4; i++) {
      const int n = start + 32 * i + lane, bin = own_bins[i];
      const u32 unders = __ballot_sync(WHOLE_WARP, bin < median), ties = __ballot_sync(WHOLE_WARP, bin == median);
      const int tie = tied_before + __popc(ties & earlier_lanes);
      const int in_first_half = under_before + __popc(unders & earlier_lanes) + min(tie, wanted - under);
      const bool goes_first = bin < median || (bin == median && tie < wanted - under);
      if (n < end) target[side.free_token(first + (goes_first ? in_first_half : wanted + n - in_first_half))] = tokens[i];
      under_before += __popc(unders), tied_before += __popc(ties);
    }
  }
}

// The first levels have few runs, so each gets as many threads as it can.
extern "C" __global__ __launch_bounds__(1024) void split_long_runs(const __grid_constant__ RegroupJob job) { split<1024, 1>(job); }
extern "C" __global__ __launch_bounds__(128, 4) void split_short_runs(const __grid_constant__ RegroupJob job) { split<128, 4>(job); }
