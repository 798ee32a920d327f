// Measures each head's relative error on the exact rows. With max_error, it also decides what the head runs next.
// A CTA takes a head.
#pragma once
#include "sparse/params.cuh"

constexpr int MEASURE_WARPS = MEASURE_THREADS / 32;
static_assert((MEASURE_WARPS & (MEASURE_WARPS - 1)) == 0, "MEASURE_THREADS must be a power of two");

// From each thread's part of the squared error, and of the squared norm.
DEV float block_relative_error(float2 squares, float2 (&shared)[MEASURE_WARPS]) {
  const float2 warp_sums = {warp_reduce<1, 32>(squares.x, Sum()), warp_reduce<1, 32>(squares.y, Sum())};
  if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = warp_sums;
  __syncthreads();
  const float2 part = shared[threadIdx.x % MEASURE_WARPS];
  const float error = warp_reduce<1, MEASURE_WARPS>(part.x, Sum());
  const float norm = warp_reduce<1, MEASURE_WARPS>(part.y, Sum());
  return error == 0 ? 0 : sqrtf(error / norm);
}

// Returns this thread's part of the squared norm, and leaves each row's squared error in `row_errors`.
DEV float compare_exact_rows(const SparseParams& params, float (&row_errors)[MAX_EXACT_ROWS]) {
  const Params& base = params.base;
  const int chunk = threadIdx.x % ROW_CHUNKS;
  float norm = 0;
  for (int n = threadIdx.x / ROW_CHUNKS; n < params.num_exact_rows; n += MEASURE_THREADS / ROW_CHUNKS) {
    const AttentionRow& row = params.exact_rows[(i64)blockIdx.x * params.num_exact_rows + n];
    const char* out_row = base.out.row(blockIdx.x / base.heads, blockIdx.x % base.heads, row.token);
    const Chunk out = load_chunk(out_row, chunk, base.row_chunks);
    float error = 0;
    UNROLL
    for (int i = 0; i < 8; i++) {
      const float exact = row.out[8 * chunk + i];
      error = fmaf(element(out, i) - exact, element(out, i) - exact, error);
      norm = fmaf(exact, exact, norm);
    }
    error = warp_reduce<1, ROW_CHUNKS>(error, Sum());
    if (chunk == 0) row_errors[n] = error;
  }
  __syncthreads();
  return norm;
}

// A thread's own row's squared error, limited as units.py explains.
DEV float limited_error(const float (&row_errors)[MAX_EXACT_ROWS], int rows) {
  float worst_other = 0;
  _Pragma("unroll 8")
  for (int n = 0; n < rows; n++)
    worst_other = fmaxf(worst_other, n == threadIdx.x ? 0 : row_errors[n]);
  const float limit = WORST_ROW_LIMIT * WORST_ROW_LIMIT * worst_other;
  return row_errors[threadIdx.x] > limit ? limit : row_errors[threadIdx.x];
}

// Those of the sample rows before they corrected anything. They miss the error of 8 bits, but there are many more.
DEV float2 sample_row_squares(const SparseParams& params) {
  const int stride = params.phase == TRIAL_PASS ? params.trial_stride : 1;
  float2 squares = {0, 0};
  for (int group = threadIdx.x; group < params.num_groups(); group += MEASURE_THREADS) {
    if (group / BLOCK_GROUPS % stride) continue;
    const float2 own = params.sample_errors[(i64)blockIdx.x * params.num_groups() + group];
    squares.x += own.x;
    squares.y += own.y;
  }
  return squares;
}

KERNEL(MEASURE_THREADS)
void measure_error(const __grid_constant__ SparseParams params) {
  __shared__ float2 warp_sums[3][MEASURE_WARPS];
  __shared__ float row_errors[MAX_EXACT_ROWS];
  HeadState state = params.states[blockIdx.x];
  if (state.skips(params.phase)) return;
  float error = 0;
  if (params.phase != TRIAL_PASS) {
    const float norm = compare_exact_rows(params, row_errors);
    const bool has_row = threadIdx.x < params.num_exact_rows;
    state.error =
        block_relative_error({has_row ? limited_error(row_errors, params.num_exact_rows) : 0, norm}, warp_sums[0]);
    // The bound takes the worst row as it is.
    if (params.max_error) error = block_relative_error({has_row ? row_errors[threadIdx.x] : 0, norm}, warp_sums[1]);
  }

  if (params.max_error && params.phase != DENSE_PASS) {
    error = fmaxf(error, block_relative_error(sample_row_squares(params), warp_sums[2]));
    state.difficulty = error * pow_fast(state.share, ERROR_EXPONENT);
    // A trial has few rows, so it acts only on a clear excess.
    const float accepted = params.phase == TRIAL_PASS ? TRIAL_ACCEPTED_ERROR : ACCEPTED_ERROR;
    state.skips_sparse = params.phase != TRIAL_PASS;
    if (error > accepted * params.max_error) {
      state.share *= pow_fast(error / (AIMED_ERROR * params.max_error), 1 / ERROR_EXPONENT);
      state.skips_sparse = params.is_last_round || state.share > MAX_SPARSE_SHARE;
      state.skips_dense = !state.skips_sparse;
      if (state.skips_sparse) state.share = 1;
    }
  }
  if (!params.max_error) state.difficulty = state.error * pow_fast(state.share, ERROR_EXPONENT);
  if (threadIdx.x == 0) params.states[blockIdx.x] = state;
}
