// Ends a block of sparse attention. In the sample pass it stores the rows' results for one range of the keys.
// In the others, each warpgroup finds its sample row's error and takes a part of it off all its rows: they were
// regrouped to behave alike, so they share much of their error.
#pragma once
#include "attention/epilogue.cuh"
#include "sparse/scheduler.cuh"

typedef float GroupErrors[BLOCK_GROUPS][HEAD_DIM];

// Row r of a lane, normalised but in V's scales. A quad stores the whole row.
DEV void store_scaled_row(float* row, const Softmax& softmax, int r, float row_sum) {
  const float inv_sum = row_sum == 0 ? 0 : __fdividef(1.f, row_sum);
  UNROLL
  for (int i = 0; i < 2 * LANE_CHUNKS; i++) {
    const auto out = [&](int j) { return softmax.acc_o[Softmax::acc_index(r, i / 2, i % 2 * 4 + j)] * inv_sum; };
    ((float4*)row)[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2] = {out(0), out(1), out(2), out(3)};
  }
}

DEV void store_sample_rows(const SparseParams& params, const SparseTile& tile, const Softmax& softmax) {
  const float own_row_sum = softmax.whole_row_sum();
  const float own_lse_log2 = softmax.row_ref_log2 + (log2_fast(own_row_sum) - P_MAX_LOG2);
  UNROLL
  for (int r = 0; r < 2; r++) {
    const float row_sum = Softmax::broadcast_row(own_row_sum, r);
    const float lse_log2 = Softmax::broadcast_row(own_lse_log2, r);
    const int n = tile.m_block * BLOCK_M + lane_row() + 8 * r;
    if (n >= params.num_sample_rows()) continue;
    const i64 index = tile.head_index(params) * params.num_sample_rows() + n;
    AttentionRow& row = params.partial_rows[index * params.sample_splits + tile.split];
    store_scaled_row(row.out, softmax, r, row_sum);
    if (threadIdx.x % 4 == 0) *(float4*)&row.lse_log2 = {lse_log2, 0, 0, 0};
  }
}

// If it is made before the main loop, its loads have landed by the end of it.
struct Correction {
  float4 wanted = {};  // in the warp that has the sample row: four channels of its attention to every key
  int visible;

  DEV static int warpgroup() { return opaque(threadIdx.x) / 128; }
  DEV static bool has_sample_row() { return opaque(threadIdx.x) % 128 / 32 == SAMPLE_ROW / 16; }
  DEV static int quarter() { return opaque(threadIdx.x) % (HEAD_DIM / 4); }
  DEV static int group(const SparseTile& tile) { return tile.m_block * BLOCK_GROUPS + warpgroup(); }

  DEV Correction(const SparseParams& params, const SparseTile& tile) {
    visible = params.queries.num_visible(tile.batch, tile.head);
    if (!tile.is_routed(params) || !has_sample_row() || group(tile) >= params.sampled_groups) return;
    wanted = __ldg((const float4*)params.sample_row(tile.head_index(params), group(tile)).out + quarter());
  }

  DEV void apply(const SparseParams& params, const SparseTile& tile, Softmax& softmax, GroupErrors& errors) const {
    const float own_row_sum = softmax.whole_row_sum();
    const float row_sum[2] = {Softmax::broadcast_row(own_row_sum, 0), Softmax::broadcast_row(own_row_sum, 1)};
    const int first = tile.m_block * BLOCK_M + warpgroup() * GROUP_ROWS;
    const bool is_visible = min(first + SAMPLE_ROW, params.queries.count - 1) < visible && first < visible;
    float4* error = (float4*)errors[warpgroup()];
    if (has_sample_row()) {
      if (threadIdx.x % 32 < 4) store_scaled_row((float*)error, softmax, 0, row_sum[0]);
      __syncwarp();
      const float4 got = error[quarter()];
      const float4 difference = {got.x - wanted.x, got.y - wanted.y, got.z - wanted.z, got.w - wanted.w};
      // A query that is not finite must spoil only its own row.
      const bool is_usable = group(tile) < params.sampled_groups && fabsf(difference.x) < HUGE_FLOAT;
      __syncwarp();
      if (threadIdx.x % 32 < HEAD_DIM / 4) error[quarter()] = is_usable ? difference : float4{};
      if (params.max_error) record(params, tile, difference, is_visible && is_usable);
    }
    named_barrier_sync<128>(2 + warpgroup());

    // A hidden query never corrects a visible one.
    if (!is_visible && first < visible) return;
    UNROLL
    for (int i = 0; i < 2 * LANE_CHUNKS; i++) {
      float four[4];
      *(float4*)four = error[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2];
      UNROLL
      for (int j = 0; j < 8; j++) {
        float& acc = softmax.acc_o[Softmax::acc_index(j / 4, i / 2, i % 2 * 4 + j % 4)];
        acc = fmaf(four[j % 4], -CORRECTION_SHARE * row_sum[j / 4], acc);
      }
    }
  }

  DEV void record(const SparseParams& params, const SparseTile& tile, float4 difference, bool counts) const {
    const ChannelStats& stats = params.base.channel_stats_of(tile.batch, params.base.key_head(tile.head));
    const float errors[4] = {difference.x, difference.y, difference.z, difference.w};
    const float outputs[4] = {wanted.x, wanted.y, wanted.z, wanted.w};
    float2 squares = {0, 0};
    UNROLL
    for (int i = 0; i < 4; i++) {
      const float scale = stats.v_scale[4 * quarter() + i];
      const float out = fmaf(outputs[i], scale, stats.v_offset[4 * quarter() + i]);
      squares.x = fmaf(errors[i] * scale, errors[i] * scale, squares.x);
      squares.y = fmaf(out, out, squares.y);
    }
    squares = {warp_reduce<1, HEAD_DIM / 4>(squares.x, Sum()), warp_reduce<1, HEAD_DIM / 4>(squares.y, Sum())};
    const i64 index = tile.head_index(params) * params.num_groups() + group(tile);
    if (threadIdx.x % 32 == 0) params.sample_errors[index] = counts ? squares : float2{0, 0};
  }
};

DEV void sparse_epilogue(const SparseParams& params, const SparseTile& tile, const LaneRows& rows, Softmax& softmax,
                         const Correction& correction, GroupErrors& errors) {
  if (params.phase == SAMPLE_PASS) {
    store_sample_rows(params, tile, softmax);
    return;
  }
  const LoudTokens& loud = params.loud_tokens[params.key_head_index(tile.batch, params.base.key_head(tile.head))];
  const int loud_count = __ldg(&loud.list.count);
  if (tile.is_routed(params)) correction.apply(params, tile, softmax, errors);
  epilogue(params.base, rows, softmax, params.returns_lse || loud_count);
}
