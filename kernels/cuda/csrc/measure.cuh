// The first pass over K and V: each tile's means and V's range, then each head's centres and scales.
// Sums run in a fixed order, so results repeat bit for bit.
#pragma once
#include "job.cuh"

constexpr int PREPARE_THREADS = 256, PREPARE_WARPS = PREPARE_THREADS / 32;

// One block per key tile.
extern "C" __global__ __launch_bounds__(PREPARE_THREADS) void measure_tiles(const __grid_constant__ Job job) {
  constexpr int ROWS_AT_ONCE = PREPARE_THREADS / ROW_CHUNKS, ROWS = TILE_KEYS / ROWS_AT_ONCE;
  __shared__ float partial[STATISTICS][ROWS_AT_ONCE][HEAD_DIM];
  const TileIndex at(job, blockIdx.x, job.key_tiles);
  const int keys = job.keys_in(at.tile), first_row = threadIdx.x / ROW_CHUNKS, chunk = threadIdx.x % ROW_CHUNKS;

  Chunk k[ROWS], v[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    const int key = at.tile * TILE_KEYS + min(first_row + r * ROWS_AT_ONCE, keys - 1);
    k[r] = load_chunk(job.k.row(at.batch, at.head, key), chunk);
    v[r] = load_chunk(job.v.row(at.batch, at.head, key), chunk);
  }
  const float share = 1.f / keys;
  UNROLL for (int i = 0; i < 8; i++) {
    float k_mean = 0, v_mean = 0, highest = -HUGE_FLOAT, lowest = HUGE_FLOAT;
    UNROLL for (int r = 0; r < ROWS; r++) {
      const float weight = first_row + r * ROWS_AT_ONCE < keys ? share : 0.f, value = element(v[r], i);
      k_mean = fmaf(element(k[r], i), weight, k_mean);
      v_mean = fmaf(value, weight, v_mean);
      highest = fmaxf(highest, value), lowest = fminf(lowest, value);
    }
    partial[K_MEAN][first_row][8 * chunk + i] = k_mean;
    partial[V_MEAN][first_row][8 * chunk + i] = v_mean;
    partial[V_HIGHEST][first_row][8 * chunk + i] = highest;
    partial[V_NEGATED_LOWEST][first_row][8 * chunk + i] = -lowest;
  }
  __syncthreads();

  for (int i = threadIdx.x; i < STATISTICS * HEAD_DIM; i += PREPARE_THREADS) {
    const int which = i / HEAD_DIM, channel = i % HEAD_DIM;
    const bool is_mean = which == K_MEAN || which == V_MEAN;
    float total = partial[which][0][channel];
    UNROLL for (int r = 1; r < ROWS_AT_ONCE; r++)
      total = is_mean ? total + partial[which][r][channel] : fmaxf(total, partial[which][r][channel]);
    job.statistic(job.key_slot(at.batch, at.head), which, channel)[at.tile] = total;
    if (is_mean && job.summary_tiles) {
      const View& summaries = which == K_MEAN ? job.k_summaries : job.v_summaries;
      ((u16*)summaries.row(at.batch, at.head, at.tile))[channel] = narrow(total, 0);
    }
  }
}

// A warp's share of the per-head reductions: one channel of one key head.
struct ChannelIndex {
  i64 slot;
  int channel;
  DEV ChannelIndex() {
    const i64 warp = (i64)blockIdx.x * PREPARE_WARPS + threadIdx.x / 32;
    slot = warp / HEAD_DIM, channel = warp % HEAD_DIM;
  }
};

extern "C" __global__ __launch_bounds__(PREPARE_THREADS) void find_centres(const __grid_constant__ Job job) {
  const ChannelIndex at;
  float k_mean = 0, v_mean = 0, highest = -HUGE_FLOAT, negated_lowest = -HUGE_FLOAT;
  _Pragma("unroll 4") for (int tile = threadIdx.x % 32; tile < job.key_tiles; tile += 32) {
    const float share = job.keys_in(tile) * (1.f / job.keys);
    k_mean = fmaf(job.statistic(at.slot, K_MEAN, at.channel)[tile], share, k_mean);
    v_mean = fmaf(job.statistic(at.slot, V_MEAN, at.channel)[tile], share, v_mean);
    highest = fmaxf(highest, job.statistic(at.slot, V_HIGHEST, at.channel)[tile]);
    negated_lowest = fmaxf(negated_lowest, job.statistic(at.slot, V_NEGATED_LOWEST, at.channel)[tile]);
  }
  k_mean = across_lanes<1, 32>(k_mean, Sum());
  v_mean = across_lanes<1, 32>(v_mean, Sum());
  const float reach = across_lanes<1, 32>(max_or_nan(highest - v_mean, negated_lowest + v_mean), Max());
  if (threadIdx.x % 32 == 0) {
    Channels& channels = job.channels[at.slot];
    channels.k_centre[at.channel] = narrow(k_mean, 0);
    channels.v_centre[at.channel] = v_mean;
    channels.v_scale[at.channel] = max_or_nan(reach, 1e-30f) / TOP_VALUE;
  }
}
