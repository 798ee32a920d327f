// Continues each row's softmax over its head's loud tokens, in 16 bits, from the output and the log-sum-exp that the
// attention kernel stored. Most heads have none. A CTA takes LOUD_QUERIES queries of one head.
#pragma once
#include "sparse/exact_attention.cuh"

constexpr int LOUD_STAGES = LOUD_CAPACITY / EXACT_STEP_KEYS;
static_assert(LOUD_STAGES * EXACT_STEP_KEYS == LOUD_CAPACITY, "MAX_LOUD_TOKENS must fill whole stages");

DEV void load_loud_tokens(ExactStage (&stages)[LOUD_STAGES], const LoudTokens& loud) {
  const int chunk = threadIdx.x % ROW_CHUNKS;
  const int padded_count = ceil_div(loud.list.count, EXACT_STEP_KEYS) * EXACT_STEP_KEYS;
  for (int n = threadIdx.x / ROW_CHUNKS; n < padded_count; n += EXACT_THREADS / ROW_CHUNKS) {
    ExactStage& stage = stages[n / EXACT_STEP_KEYS];
    const bool exists = n < loud.list.count;
    stage.k[n % EXACT_STEP_KEYS][chunk] = exists ? loud.k[n][chunk] : Chunk{};
    stage.v[n % EXACT_STEP_KEYS][chunk] = exists ? loud.v[n][chunk] : Chunk{};
    if (chunk == 0) stage.bias[n % EXACT_STEP_KEYS] = exists ? loud.bias[n] : MINUS_INFINITY;
  }
  __syncthreads();
}

// A row of the output, with a lane's pairs of channels where an ExactRow keeps them.
struct StoredRow {
  u32* pairs;
  float* lse;
  int row_chunks;

  DEV static StoredRow of_output(const Params& base, int batch, int head, int token) {
    u32* row = (u32*)base.out.row(batch, head, token);
    return {row + threadIdx.x % 4, (float*)base.lse.row(batch, head, token), base.row_chunks};
  }

  // Where attend_crowded_heads left a row, because the output did not exist yet.
  DEV static StoredRow waiting(const SparseParams& params, int batch, int head, int token) {
    const Params& base = params.base;
    const i64 index = (i64)(head % (base.heads / base.key_heads)) * params.queries.count + token;
    u32* row = (u32*)PackedUnits(params, batch, base.key_head(head)).tiles + index * (HEAD_DIM / 2 + 1);
    return {row + threadIdx.x % 4, (float*)row + HEAD_DIM / 2, ROW_CHUNKS};
  }

  DEV void load(ExactRow& row) const {
    UNROLL
    for (int chunk = 0; chunk < ROW_CHUNKS; chunk++) {
      const Chunk pair = {{chunk < row_chunks ? pairs[4 * chunk] : 0}};
      row.acc_o[2 * chunk] = element(pair, 0);
      row.acc_o[2 * chunk + 1] = element(pair, 1);
    }
    row.row_max = max_or_nan(*lse * LOG2_E, -HUGE_FLOAT);
    row.row_sum = threadIdx.x % 4 == 0;
  }

  DEV void store(const ExactRow& row, float row_sum) const {
    const float inv_sum = __fdividef(1.f, row_sum);
    UNROLL
    for (int chunk = 0; chunk < ROW_CHUNKS; chunk++) {
      if (chunk < row_chunks)
        pairs[4 * chunk] = pack_x2(row.acc_o[2 * chunk] * inv_sum, row.acc_o[2 * chunk + 1] * inv_sum);
    }
    if (threadIdx.x % 4 == 0) *lse = (row.row_max + log2_fast(row_sum)) / LOG2_E;
  }
};

KERNEL(EXACT_THREADS, EXACT_CTAS_PER_SM)
void add_loud_tokens(const __grid_constant__ SparseParams params) {
  wait_for_earlier_kernels();
  __shared__ ExactStage stages[LOUD_STAGES];
  const Params& base = params.base;
  const int head_index = blockIdx.x % params.num_heads();
  const int batch = head_index / base.heads;
  const int head = head_index % base.heads;
  const LoudTokens& loud = params.loud_tokens[params.key_head_index(batch, base.key_head(head))];
  const int count = loud.list.count;
  const bool is_crowded = params.states[head_index].is_crowded;
  if (!(count || is_crowded) || !params.states[head_index].ends_in(params.phase)) return;
  load_loud_tokens(stages, loud);

  const int start = blockIdx.x / params.num_heads() * LOUD_QUERIES;
  const int end = min(start + LOUD_QUERIES, params.queries.count);
  _Pragma("unroll 1")
  for (int first = start + warp_index() * 16; first < end; first += EXACT_ROWS) {
    const int upper = first + threadIdx.x % 32 / 4;
    ExactRow rows[2];
    RowFragment q[2];
    UNROLL
    for (int r = 0; r < 2; r++) {
      rows[r].token = min(upper + 8 * r, end - 1);
      q[r] = load_row_fragment(base.q.row(batch, head, rows[r].token), base.row_chunks);
      const StoredRow waiting = StoredRow::waiting(params, batch, head, rows[r].token);
      (is_crowded ? waiting : StoredRow::of_output(base, batch, head, rows[r].token)).load(rows[r]);
    }
    _Pragma("unroll 1")
    for (int stage = 0; stage * EXACT_STEP_KEYS < count; stage++)
      attend_stage(rows, q, stages[stage], base.scale, 0);
    __syncwarp();
    UNROLL
    for (int r = 0; r < 2; r++) {
      const float row_sum = warp_reduce<1, 4>(rows[r].row_sum, Sum());
      if (upper + 8 * r < end) StoredRow::of_output(base, batch, head, rows[r].token).store(rows[r], row_sum);
    }
  }
}
