// The tree's lower levels, from SEGMENT tokens down to LEAF, in shared memory. A warp takes a segment.
#pragma once
#include "regroup/principal_component.cuh"

static_assert(SEGMENT == 256, "SEGMENT must be 256: a sketch's number is a byte");
static_assert(LEAF == 16, "LEAF must be 16: the shortest run is one MMA's");
constexpr int LANE_KEYS = SEGMENT / 32;

// Compares each of a lane's keys with the one whose number differs by these bits.
template <int BITS>
DEV void order_within_lane(int (&keys)[LANE_KEYS]) {
  UNROLL
  for (int i = 0; i < LANE_KEYS; i++) {
    if (i > (i ^ BITS)) continue;
    const int lower = min(keys[i], keys[i ^ BITS]);
    keys[i ^ BITS] = max(keys[i], keys[i ^ BITS]);
    keys[i] = lower;
  }
}

// The same, with the keys of the lane whose number differs by `lane_bits`.
template <int BITS>
DEV void order_across_lanes(int (&keys)[LANE_KEYS], int lane_bits) {
  const bool is_first = threadIdx.x < (threadIdx.x ^ lane_bits);
  int others[LANE_KEYS];
  UNROLL
  for (int i = 0; i < LANE_KEYS; i++)
    others[i] = __shfl_xor_sync(FULL_MASK, keys[i ^ BITS], lane_bits);
  UNROLL
  for (int i = 0; i < LANE_KEYS; i++)
    keys[i] = is_first ? min(keys[i], others[i]) : max(keys[i], others[i]);
}

// A bitonic sort of the keys of each `run_lanes` lanes.
DEV void sort_runs(int (&keys)[LANE_KEYS], int run_lanes) {
  order_within_lane<1>(keys);
  order_within_lane<3>(keys);
  order_within_lane<1>(keys);
  order_within_lane<7>(keys);
  order_within_lane<2>(keys);
  order_within_lane<1>(keys);
  _Pragma("unroll 1")
  for (int lanes = 2; lanes <= run_lanes; lanes *= 2) {
    order_across_lanes<7>(keys, lanes - 1);
    _Pragma("unroll 1")
    for (int bit = lanes / 4; bit; bit /= 2)
      order_across_lanes<0>(keys, bit);
    order_within_lane<4>(keys);
    order_within_lane<2>(keys);
    order_within_lane<1>(keys);
  }
}

KERNEL(32)
void sort_segments(const __grid_constant__ RegroupParams params) {
  wait_for_earlier_kernels();
  __shared__ SharedSketches<SEGMENT> sketches;
  __shared__ u8 order[SEGMENT];
  __shared__ uint4 directions[SEGMENT / LEAF / 2][2];
  const HeadPart at(params);
  const int lane = threadIdx.x;
  const int first = at.index * SEGMENT;
  const int count = min(at.num_sorted(params) - first, SEGMENT);

  int tokens[2 * LANE_KEYS];
  UNROLL
  for (int i = 0; i < 2 * LANE_KEYS; i++)
    tokens[i] = 16 * i + lane / 2 < count ? at.token(params, first + 16 * i + lane / 2) : 0;
  UNROLL
  for (int i = 0; i < 2 * LANE_KEYS; i++) {
    const int n = 16 * i + lane / 2;
    order[n] = n;
    sketches.load_async(n, lane % 2, at.sketches[tokens[i]]);
  }
  cp_async_commit();
  cp_async_wait<0>();
  __syncwarp();

  _Pragma("unroll 1")
  for (int size = SEGMENT; size > LEAF && count > 0; size /= 2) {
    // A short run's sample repeats some of its sketches.
    _Pragma("unroll 1")
    for (int run = 0; run * size < count; run++) {
      const int stride = (min(size, count - run * size) << 16) >> (__ffs(size) - 1);
      const auto sketch_of = [&](int n) { return order[run * size + (n * stride >> 16)]; };
      store_principal_component(directions[run], covariance(sketches, size, sketch_of));
    }
    __syncwarp();

    // The sketch's number in a key's low byte breaks ties. Empty places rank last.
    const int run = LANE_KEYS * lane >> (__ffs(size) - 1);
    const uint4 direction[2] = {directions[run][0], directions[run][1]};
    int keys[LANE_KEYS];
    UNROLL
    for (int i = 0; i < LANE_KEYS; i++) {
      const int sketch = order[LANE_KEYS * lane + i];
      keys[i] = (sketch < count ? sketches.project(sketch, direction) : 1 << 20) * SEGMENT + sketch;
    }
    sort_runs(keys, size / LANE_KEYS);
    UNROLL
    for (int i = 0; i < LANE_KEYS; i++)
      order[LANE_KEYS * lane + i] = keys[i];
    __syncwarp();
  }

  const Tokens& side = params.sorted();
  UNROLL
  for (int i = 0; i < LANE_KEYS; i++) {
    const int n = 32 * i + lane;
    const int position = min(first + n, side.count - 1);
    tokens[i] = n < count ? at.token(params, first + order[n]) : side.at(at.batch, at.head, position);
  }
  __syncwarp();
  UNROLL
  for (int i = 0; i < LANE_KEYS; i++) {
    if (first + 32 * i + lane < side.count) at.order[first + 32 * i + lane] = tokens[i];
  }
}
