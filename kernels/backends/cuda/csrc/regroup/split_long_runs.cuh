// One of the tree's upper levels, whose runs are whole segments of SEGMENT positions. Each run is split near its median
// along its principal component. A CTA takes a run, and each of its warps a range of that.
// Where the runs are too few to fill the card, a CTA takes a part of one. One launch then bins, and the next
// partitions.
#pragma once
#include "regroup/principal_component.cuh"

constexpr int BINS = 256;
constexpr int LANE_BINS = BINS / 32;
// The median lies within one mean absolute deviation of the mean.
constexpr float BINS_PER_DEVIATION = 80;
// The positions that a lane has in flight.
constexpr int TURN = 8;

typedef int Histogram[BINS];

// A run's bounds, and where it is split, as positions in the order.
struct LongRun {
  int start, middle, end;

  DEV LongRun(int count, int level, int index) {
    int low = 0;
    int high = ceil_div(count, SEGMENT);
    for (int bit = level - 1; bit >= 0; bit--)
      (index >> bit & 1 ? low : high) = (low + high) / 2;
    start = low * SEGMENT;
    middle = (low + high) / 2 * SEGMENT;
    end = min(high * SEGMENT, count);
  }
};

struct Binning {
  uint4 direction[2];
  float slope, offset;

  // One warp fits it to the run's sample, and centres the bins on the mean of some of that.
  DEV void fit(SharedSketches<SPLIT_SAMPLES>& sample) {
    store_principal_component(direction, covariance(sample, SPLIT_SAMPLES, [](int n) { return n; }));
    __syncwarp();
    const float along = sample.project(threadIdx.x, direction);
    const float mean = warp_reduce<1, 32>(along, Sum()) / 32;
    const float deviation = warp_reduce<1, 32>(fabsf(along - mean), Sum()) / 32;
    const float steepness = __fdividef(BINS_PER_DEVIATION, fmaxf(deviation, 1));
    slope = steepness;
    offset = BINS / 2 - mean * steepness;
  }

  DEV int bin(int along) const { return fminf(fmaxf(fmaf(along, slope, offset), 0), BINS - 1); }
};

// A pair of lanes reads each of its two sketches together, which the L1 cache serves twice as fast.
DEV void bin_range(const RegroupParams& params, const HeadPart& at, const Binning& binning, int start, int end,
                   Histogram& histogram) {
  const int lane = threadIdx.x % 32;
  const uint4 direction = binning.direction[lane % 2];
  _Pragma("unroll 1")
  for (int first = start; first < end; first += 32 * TURN) {
    int tokens[TURN];
    uint4 halves[TURN][2];
    UNROLL
    for (int i = 0; i < TURN; i++)
      tokens[i] = at.token(params, min(first + 32 * i + lane, end - 1));
    UNROLL
    for (int i = 0; i < TURN; i++) {
      UNROLL
      for (int j = 0; j < 2; j++)
        halves[i][j] = __ldg((const uint4*)(at.sketches + __shfl_sync(FULL_MASK, tokens[i], j, 2)) + lane % 2);
    }
    UNROLL
    for (int i = 0; i < TURN; i++) {
      const int even = dot_half(halves[i][0], direction);
      const int odd = dot_half(halves[i][1], direction);
      const u32 bin = binning.bin((lane % 2 ? odd : even) + __shfl_xor_sync(FULL_MASK, lane % 2 ? even : odd, 1));
      if (first + 32 * i + lane >= end) continue;
      at.binned[first + 32 * i + lane] = {(u32)tokens[i], bin};
      atomicAdd(histogram + bin, 1);
    }
  }
}

// The bin in which the left part ends. It is divided by position, so that the left part is whole segments.
struct Boundary {
  int bin = 0;
  int ties_to_left = 0;
  int below_before = 0, tied_before = 0;  // in the earlier ranges

  // The histograms are the earlier parts', each warp's, and the later parts'.
  DEV Boundary(const Histogram* histograms, int left_size) {
    const int first_bin = threadIdx.x % 32 * LANE_BINS;
    int in_run[LANE_BINS] = {};
    int earlier[LANE_BINS];
    _Pragma("unroll 1")
    for (int n = 0; n < blockDim.x / 32 + 2; n++) {
      __align__(16) int counts[LANE_BINS];
      UNROLL
      for (int i = 0; i < LANE_BINS / 4; i++)
        ((uint4*)counts)[i] = ((const uint4*)(histograms[n] + first_bin))[i];
      UNROLL
      for (int i = 0; i < LANE_BINS; i++) {
        if (n == threadIdx.x / 32 + 1) earlier[i] = in_run[i];
        in_run[i] += counts[i];
      }
    }
    int own = 0;
    for (const int count : in_run)
      own += count;
    int below = warp_exclusive_sum(own);
    UNROLL
    for (int i = 0; i < LANE_BINS; i++) {
      if (below + in_run[i] <= left_size) {
        below_before += earlier[i];
      } else if (below <= left_size) {
        bin = first_bin + i;
        ties_to_left = left_size - below;
        tied_before = earlier[i];
      }
      below += in_run[i];
    }
    bin = redux_sum(bin);
    ties_to_left = redux_sum(ties_to_left);
    below_before = redux_sum(below_before);
    tied_before = redux_sum(tied_before);
  }
};

// A stable partition of one warp's range of the run.
DEV void partition_range(const HeadPart& at, const LongRun& run, Boundary boundary, int start, int end) {
  _Pragma("unroll 1")
  for (int first = start; first < end; first += 32 * TURN) {
    uint2 binned[TURN];
    UNROLL
    for (int i = 0; i < TURN; i++) {
      const int position = first + 32 * i + threadIdx.x % 32;
      binned[i] = position < end ? at.binned[position] : uint2{0, BINS};
    }
    UNROLL
    for (int i = 0; i < TURN; i++) {
      const int bin = binned[i].y;
      const u32 below_lanes = __ballot_sync(FULL_MASK, bin < boundary.bin);
      const u32 tied_lanes = __ballot_sync(FULL_MASK, bin == boundary.bin);
      const int tie_rank = boundary.tied_before + lanes_before(tied_lanes);
      const int left_before = boundary.below_before + lanes_before(below_lanes) + min(tie_rank, boundary.ties_to_left);
      const bool goes_left = bin < boundary.bin + (tie_rank < boundary.ties_to_left);
      const int right_before = first + 32 * i + threadIdx.x % 32 - run.start - left_before;
      if (bin < BINS) at.order[goes_left ? run.start + left_before : run.middle + right_before] = binned[i].x;
      boundary.below_before += __popc(below_lanes);
      boundary.tied_before += __popc(tied_lanes);
    }
  }
}

DEV const Binning& fit_binning(const RegroupParams& params, const HeadPart& at, const LongRun& run) {
  __shared__ SharedSketches<SPLIT_SAMPLES> sample;
  __shared__ Binning binning;
  static_assert(MIN_SPLIT_THREADS * TURN >= 2 * SPLIT_SAMPLES, "MIN_SPLIT_THREADS must load the sample in one turn");
  const auto sample_of = [](int i) { return (i * blockDim.x + threadIdx.x) / 2; };
  int tokens[TURN];
  UNROLL
  for (int i = 0; i < TURN; i++) {
    const int position = run.start + sample_index(sample_of(i), run.end - run.start);
    if (sample_of(i) < SPLIT_SAMPLES) tokens[i] = at.token(params, position);
  }
  UNROLL
  for (int i = 0; i < TURN; i++) {
    if (sample_of(i) < SPLIT_SAMPLES) sample.load_async(sample_of(i), threadIdx.x % 2, at.sketches[tokens[i]]);
  }
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
  if (warp_index() == 0) binning.fit(sample);
  __syncthreads();
  return binning;
}

KERNEL(MAX_SPLIT_THREADS)
void split_long_runs(const __grid_constant__ RegroupParams params) {
  wait_for_earlier_kernels();
  const HeadPart at(params);
  const int part = at.index % params.parts;
  const LongRun run(at.num_sorted(params), params.level, at.index / params.parts);
  // The first level also fills the order, so there a single segment is split into nothing and itself.
  if (run.end <= run.start || (params.level && run.middle == run.start)) return;
  const int warps = blockDim.x / 32;
  const int range = ceil_div(run.end - run.start, params.parts * blockDim.x) * 32;
  const int start = run.start + (part * warps + warp_index()) * range;
  const int end = min(start + range, run.end);
  Histogram* histograms = dynamic_smem<Histogram>();
  Histogram& histogram = histograms[threadIdx.x / 32 + 1];
  const auto of_part = [&](int n) {
    return params.histograms + (blockIdx.x + (n - part) * params.batches * params.sorted_heads()) * BINS;
  };

  for (int bin = threadIdx.x % 32; bin < BINS; bin += 32)
    histogram[bin] = 0;
  __syncwarp();
  if (!params.is_binned) bin_range(params, at, fit_binning(params, at, run), start, end, histogram);
  _Pragma("unroll 8")
  for (int position = start + threadIdx.x % 32; position < end && params.is_binned; position += 32)
    atomicAdd(histogram + at.binned[position].y, 1);
  for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) {
    int earlier = 0;
    int later = 0;
    _Pragma("unroll 8")
    for (int n = 0; n < params.parts * params.is_binned; n++) {
      const int count = of_part(n)[bin];
      earlier += n < part ? count : 0;
      later += n > part ? count : 0;
    }
    histograms[0][bin] = earlier;
    histograms[warps + 1][bin] = later;
  }
  __syncthreads();
  if (params.parts == 1 || params.is_binned) {
    partition_range(at, run, Boundary(histograms, run.middle - run.start), start, end);
    return;
  }
  for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) {
    int count = 0;
    for (int warp = 0; warp < warps; warp++)
      count += histograms[warp + 1][bin];
    of_part(part)[bin] = count;
  }
}
