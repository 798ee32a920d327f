// The first pass over K and V: each tile's means and V's range, then each head's centres and scales.
// Hidden keys take no part. Sums run in a fixed order, so results repeat bit for bit.
#pragma once
#include "job.cuh"

constexpr int PREPARE_THREADS = 2 * TILE_KEYS, PREPARE_WARPS = PREPARE_THREADS / 32;

// A thread block's tile of keys. Heads vary fastest, as they do in most models' memory.
struct KeyTile {
  int batch, head, slot, index;
  int first, left;   // its first position, and the positions from there to the end of the sequence
  const int* order;  // the token at each position, if they were regrouped

  DEV KeyTile(const Job& job, int number) : head(number % job.key_heads), slot(number / job.key_heads) {
    batch = job.keys.batch_of(slot, TILE_KEYS, job.summary_tiles);
    const Span span = job.key_span(batch);
    index = slot - span.first_unit;
    first = span.start + index * TILE_KEYS, left = index < 0 ? 0 : span.length - index * TILE_KEYS;
    order = job.key_order.data ? (const int*)job.key_order.row(batch, head, 0) : nullptr;
  }
  // Padding repeats the last key.
  DEV int token(int key) const {
    const int position = first + min(key, left - 1);
    return order ? __ldg(order + position) : position;
  }
  DEV const char* row(const View& view, int key) const { return view.row(batch, head, token(key)); }
  DEV float mask(const View& bias, int key) const { return bias.data ? __ldg((const float*)row(bias, key)) : 0.f; }
  DEV float bias(const View& bias, int key) const { return key < left ? mask(bias, key) : MINUS_INFINITY; }
};

extern "C" __global__ __launch_bounds__(PREPARE_THREADS, (HEAD_DIM == 64 ? 768 : 512) / PREPARE_THREADS) void measure_tiles(const __grid_constant__ Job job) {
  constexpr int ROWS_AT_ONCE = PREPARE_THREADS / ROW_CHUNKS, ROWS = TILE_KEYS / ROWS_AT_ONCE;
  __shared__ float partial[VISIBLE_KEYS][ROWS_AT_ONCE][HEAD_DIM];
  const KeyTile at(job, blockIdx.x);
  if (at.left <= 0) return;
  const int first_row = threadIdx.x / ROW_CHUNKS, chunk = threadIdx.x % ROW_CHUNKS;

  Chunk k[ROWS], v[ROWS];
  bool visible[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) visible[r] = at.bias(job.key_bias, first_row + r * ROWS_AT_ONCE) != MINUS_INFINITY;
  int tokens[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) tokens[r] = at.token(first_row + r * ROWS_AT_ONCE);
  UNROLL for (int r = 0; r < ROWS; r++) {
    k[r] = load_chunk(job.k.row(at.batch, at.head, tokens[r]), chunk, visible[r] ? job.row_chunks : 0);
    v[r] = load_chunk(job.v.row(at.batch, at.head, tokens[r]), chunk, visible[r] ? job.row_chunks : 0);
  }
  float shares[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++)
    shares[r] = job.key_shares.data && visible[r] ? __ldg((const float*)job.key_shares.row(at.batch, at.head, at.first + first_row + r * ROWS_AT_ONCE)) : 0;
  float keys = 0, weight = 0;
  UNROLL for (int key = 0; key < TILE_KEYS; key += 32) {
    const float bias = at.bias(job.key_bias, key + threadIdx.x % 32);
    keys += bias != MINUS_INFINITY, weight += exp2_fast(bias);
  }
  keys = across_lanes<1, 32>(keys, Sum()), weight = across_lanes<1, 32>(weight, Sum());
  if (threadIdx.x == 0) {
    job.statistic(at.head, VISIBLE_KEYS, 0)[at.slot] = keys;
    if (job.summary_tiles && !job.key_shares.data) *(float*)job.summary_bias.row(at.batch, at.head, at.index) = log2_fast(weight);
  }

  const float share = 1.f / fmaxf(keys, 1);
  UNROLL for (int i = 0; i < 8; i++) {
    float k_mean = 0, v_mean = 0, highest = -HUGE_FLOAT, lowest = HUGE_FLOAT;
    UNROLL for (int r = 0; r < ROWS; r++) {
      const float value = element(v[r], i);
      k_mean = fmaf(element(k[r], i), share, k_mean), v_mean = fmaf(value, share, v_mean);
      if (visible[r]) highest = fmaxf(highest, value), lowest = fminf(lowest, value);
    }
    partial[K_MEAN][first_row][8 * chunk + i] = k_mean;
    partial[V_MEAN][first_row][8 * chunk + i] = v_mean;
    partial[V_HIGHEST][first_row][8 * chunk + i] = highest;
    partial[V_NEGATED_LOWEST][first_row][8 * chunk + i] = -lowest;
  }
  __syncthreads();

  const auto store_summary = [&](int which, int channel, float mean) {
    ((u16*)(which == K_MEAN ? job.k_summaries : job.v_summaries).row(at.batch, at.head, at.index))[channel] = narrow(mean, 0);
  };
  for (int i = threadIdx.x; i < VISIBLE_KEYS * HEAD_DIM; i += PREPARE_THREADS) {
    const int which = i / HEAD_DIM, channel = i % HEAD_DIM;
    const bool is_mean = which == K_MEAN || which == V_MEAN;
    float total = partial[which][0][channel];
    UNROLL for (int r = 1; r < ROWS_AT_ONCE; r++)
      total = is_mean ? total + partial[which][r][channel] : fmaxf(total, partial[which][r][channel]);
    job.statistic(at.head, which, channel)[at.slot] = total;
    if (is_mean && job.summary_tiles && !job.key_shares.data) store_summary(which, channel, total);
  }
  if (!job.key_shares.data) return;

  __syncthreads();
  UNROLL for (int i = 0; i < 8; i++) {
    float k_mean = 0, v_mean = 0;
    UNROLL for (int r = 0; r < ROWS; r++) k_mean = fmaf(element(k[r], i), shares[r], k_mean), v_mean = fmaf(element(v[r], i), shares[r], v_mean);
    partial[K_MEAN][first_row][8 * chunk + i] = k_mean, partial[V_MEAN][first_row][8 * chunk + i] = v_mean;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * HEAD_DIM; i += PREPARE_THREADS) {
    float total = 0;
    UNROLL for (int r = 0; r < ROWS_AT_ONCE; r++) total += partial[i / HEAD_DIM][r][i % HEAD_DIM];
    store_summary(i / HEAD_DIM, i % HEAD_DIM, total);
  }
}

// A warp's share of the reductions over tiles: one channel of one key head of one sequence.
struct ChannelIndex {
  int batch, head, channel, first_slot, end_slot, keys;
  DEV ChannelIndex(const Job& job) {
    const i64 warp = (i64)blockIdx.x * PREPARE_WARPS + threadIdx.x / 32;
    channel = warp % HEAD_DIM, head = warp / HEAD_DIM % job.key_heads, batch = warp / HEAD_DIM / job.key_heads;
    const Span span = job.key_span(batch);
    first_slot = span.first_unit, end_slot = first_slot + ceil_div(span.length, TILE_KEYS), keys = span.length;
  }
};

extern "C" __global__ __launch_bounds__(PREPARE_THREADS) void find_centres(const __grid_constant__ Job job) {
  const ChannelIndex at(job);
  float visible = 0, k_mean = 0, v_mean = 0, highest = -HUGE_FLOAT, negated_lowest = -HUGE_FLOAT, quietest = HUGE_FLOAT;
  _Pragma("unroll 4") for (int slot = at.first_slot + threadIdx.x % 32; slot < at.end_slot; slot += 32) {
    const auto statistic = [&](int which) { return job.statistic(at.head, which, at.channel)[slot]; };
    const float keys = job.statistic(at.head, VISIBLE_KEYS, 0)[slot], share = keys * (1.f / at.keys);
    const float high = statistic(V_HIGHEST), negated_low = statistic(V_NEGATED_LOWEST);
    visible += keys, k_mean = fmaf(statistic(K_MEAN), share, k_mean), v_mean = fmaf(statistic(V_MEAN), share, v_mean);
    highest = fmaxf(highest, high), negated_lowest = fmaxf(negated_lowest, negated_low);
    if (keys) quietest = fminf(quietest, fmaxf(high, negated_low));
  }
  visible = fmaxf(across_lanes<1, 32>(visible, Sum()), 1);
  k_mean = across_lanes<1, 32>(k_mean, Sum()) * (at.keys / visible);
  v_mean = across_lanes<1, 32>(v_mean, Sum()) * (at.keys / visible);
  // A mean far beyond some tile's values would drown them, and there may be queries that see only that tile.
  const float centre = fabsf(v_mean) / 2 <= -across_lanes<1, 32>(-quietest, Max()) ? v_mean : 0;
  const float reach = across_lanes<1, 32>(fmaxf(highest - centre, negated_lowest + centre), Max());
  if (threadIdx.x % 32 == 0) {
    Channels& channels = job.channels_of(at.batch, at.head);
    channels.k_centre[at.channel] = narrow(k_mean, 0);
    channels.v_centre[at.channel] = centre;
    channels.v_scale[at.channel] = fmaf(v_mean, 0.f, fmaxf(reach, 1e-30f) / TOP_VALUE);  // NaN if V holds one
    if (at.channel == 0) channels.visible_keys = visible;
  }
}
