// Measures each head's relative error, on its odd rows and on the exact rows, which stand for all the others.
// With max_error, it also decides what the head runs next. A CTA takes a head.
#pragma once
#include "sparse/params.cuh"

constexpr int MEASURE_WARPS = MEASURE_THREADS / 32;
static_assert((MEASURE_WARPS & (MEASURE_WARPS - 1)) == 0 && MEASURE_THREADS >= ODD_ROWS * ROW_CHUNKS,
              "MEASURE_THREADS must be a power of two that covers the odd rows");

// Sums over the rows that count.
struct __align__(16) Squares {
  float error, norm, rows;
  float limited_error;  // as units.py explains

  DEV void add(const Squares& other) {
    error += other.error;
    norm += other.norm;
    rows += other.rows;
    limited_error += other.limited_error;
  }

  template <int LANES>
  DEV Squares over_lanes() const {
    const auto sum = [](float x) { return warp_reduce<1, LANES>(x, Sum()); };
    return {sum(error), sum(norm), sum(rows), sum(limited_error)};
  }

  DEV Squares over_block() const {
    __shared__ Squares of_warps[MEASURE_WARPS];
    const Squares of_warp = over_lanes<32>();
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    return of_warps[threadIdx.x % MEASURE_WARPS].over_lanes<MEASURE_WARPS>();
  }
};

DEV float relative_error(float error, float norm) { return error == 0 ? 0 : sqrtf(error / norm); }

// ROW_CHUNKS lanes take a row, and each eight channels.
struct RowMeter {
  const SparseParams& params;
  int batch = blockIdx.x / params.base.heads;
  int head = blockIdx.x % params.base.heads;
  int chunk = threadIdx.x % ROW_CHUNKS;

  // A row that is rightly not finite does not count.
  DEV Squares compare(int token, const float* exact) const {
    const Chunk out = load_chunk(params.base.out.row(batch, head, token), chunk, params.base.row_chunks);
    float error = 0;
    float norm = 0;
    UNROLL
    for (int i = 0; i < 8; i++) {
      error = fmaf(element(out, i) - exact[i], element(out, i) - exact[i], error);
      norm = fmaf(exact[i], exact[i], norm);
    }
    error = warp_reduce<1, ROW_CHUNKS>(error, Sum());
    norm = warp_reduce<1, ROW_CHUNKS>(norm, Sum());
    return norm == norm ? Squares{error, norm, 1, error} : Squares{};
  }

  // The sample pass left it in V's scales, and without the loud tokens.
  DEV Squares compare_odd_row(int n, int token) const {
    const Params& base = params.base;
    const i64 key_head_index = params.key_head_index(batch, base.key_head(head));
    const ChannelStats& stats = base.channel_stats[key_head_index];
    const LoudTokens& loud = params.loud_tokens[key_head_index];
    const AttentionRow& row = params.sample_row(blockIdx.x, params.sampled_groups + n);
    const Chunk q = load_chunk(base.q.row(batch, head, token), chunk, base.row_chunks);
    float exact[8];
    UNROLL
    for (int i = 0; i < 8; i++)
      exact[i] = fmaf(row.out[8 * chunk + i], stats.v_scale[8 * chunk + i], stats.v_offset[8 * chunk + i]);
    float lse_log2 = row.lse_log2;
    for (int i = 0; i < loud.list.count; i++) {
      float score = 0;
      UNROLL
      for (int j = 0; j < 8; j++)
        score += element(q, j) * (element(loud.k[i][chunk], j) - element(((const Chunk*)stats.k_mean)[chunk], j));
      const float score_log2 = fmaf(warp_reduce<1, ROW_CHUNKS>(score, Sum()), base.scale * LOG2_E, loud.bias[i]);
      lse_log2 = fmaxf(lse_log2, score_log2) + log2_fast(1 + exp2_fast(-fabsf(lse_log2 - score_log2)));
      UNROLL
      for (int j = 0; j < 8; j++)
        exact[j] = fmaf(exp2_fast(score_log2 - lse_log2), element(loud.v[i][chunk], j) - exact[j], exact[j]);
    }
    return compare(token, exact);
  }
};

// An estimate for all of the head's rows.
DEV Squares measure_rows(const SparseParams& params, bool has_odd_rows) {
  __shared__ Squares of_rows[MAX_EXACT_ROWS];
  __shared__ int odd_tokens[ODD_ROWS], exact_tokens[MAX_EXACT_ROWS];
  const RowMeter meter = {params};
  const int own_row = threadIdx.x / ROW_CHUNKS;
  Squares odd = {};
  if (own_row < ODD_ROWS) {
    const OddRow row = {has_odd_rows ? params.odd_rows[blockIdx.x * ODD_ROWS + own_row] : 0};
    const Squares squares = meter.compare_odd_row(own_row, row.token());
    if (meter.chunk == 0) odd_tokens[own_row] = row.exists() ? row.token() : -1;
    if (meter.chunk == 0 && row.exists()) odd = squares;
  }
  for (int n = own_row; n < params.num_exact_rows; n += MEASURE_THREADS / ROW_CHUNKS) {
    const AttentionRow& row = params.exact_rows[(i64)blockIdx.x * params.num_exact_rows + n];
    of_rows[n] = meter.compare(row.token, row.out + 8 * meter.chunk);
    exact_tokens[n] = row.token;
  }
  odd = odd.over_block();

  Squares usual = {};
  if (threadIdx.x < params.num_exact_rows) {
    usual = of_rows[threadIdx.x];
    for (const int token : odd_tokens)
      usual = token == exact_tokens[threadIdx.x] ? Squares{} : usual;
    of_rows[threadIdx.x] = usual;
  }
  __syncthreads();
  float worst_other = 0;
  _Pragma("unroll 8")
  for (int n = 0; n < params.num_exact_rows && usual.rows; n++)
    worst_other = fmaxf(worst_other, n == threadIdx.x ? 0 : of_rows[n].error);
  const float limit = WORST_ROW_LIMIT * WORST_ROW_LIMIT * worst_other;
  usual.limited_error = usual.error > limit ? limit : usual.error;
  usual = usual.over_block();

  const float weight = (params.num_real_queries(meter.batch, meter.head) - odd.rows) / usual.rows;
  odd.add({usual.error * weight, usual.norm * weight, 0, usual.limited_error * weight});
  return odd;
}

// That of the sample rows before they corrected anything. They miss the error of 8 bits, but there are many more.
DEV float sample_row_error(const SparseParams& params) {
  const int stride = params.phase == TRIAL_PASS ? params.trial_stride : 1;
  Squares squares = {};
  for (int group = threadIdx.x; group < params.num_groups(); group += MEASURE_THREADS) {
    if (group / BLOCK_GROUPS % stride) continue;
    const float2 own = params.sample_errors[(i64)blockIdx.x * params.num_groups() + group];
    squares.add({own.x, own.y});
  }
  squares = squares.over_block();
  return relative_error(squares.error, squares.norm);
}

KERNEL(MEASURE_THREADS)
void measure_error(const __grid_constant__ SparseParams params) {
  wait_for_earlier_kernels();
  HeadState state = params.states[blockIdx.x];
  if (!state.ends_in(params.phase)) return;
  const bool is_sparse = params.phase != DENSE_PASS && !state.is_crowded;
  float error = 0;
  if (params.phase != TRIAL_PASS) {
    const Squares squares = measure_rows(params, is_sparse);
    state.error = relative_error(squares.limited_error, squares.norm);
    // The bound takes the worst row as it is.
    error = params.max_error ? relative_error(squares.error, squares.norm) : state.error;
  }
  if (is_sparse && params.max_error) error = fmaxf(error, sample_row_error(params));
  if (is_sparse) state.difficulty = error * pow_fast(state.share, ERROR_EXPONENT);

  if (is_sparse && params.max_error) {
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
  if (threadIdx.x == 0) params.states[blockIdx.x] = state;
}
