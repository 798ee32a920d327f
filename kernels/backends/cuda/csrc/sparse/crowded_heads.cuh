// Attention in 16 bits for the heads that have more loud tokens than a list holds. There are seldom any.
// A CTA takes EXACT_ROWS queries of each. K and V may be freed before the output exists, so the rows wait where the
// head's units were, until add_loud_tokens moves them.
#pragma once
#include "sparse/add_loud_tokens.cuh"
#include "sparse/key_stream.cuh"

KERNEL(EXACT_THREADS, EXACT_CTAS_PER_SM)
void attend_crowded_heads(const __grid_constant__ SparseParams params) {
  wait_for_earlier_kernels();
  const Params& base = params.base;
  if (!params.any_head([](const HeadState& state) { return state.is_crowded; })) return;
  _Pragma("unroll 1")
  for (int head_index = 0; head_index < params.num_heads(); head_index++) {
    if (!params.states[head_index].is_crowded) continue;
    const int batch = head_index / base.heads;
    const int head = head_index % base.heads;
    const int upper = blockIdx.x * EXACT_ROWS + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    ExactRow rows[2];
    RowFragment q[2];
    UNROLL
    for (int r = 0; r < 2; r++) {
      rows[r].token = min(upper + 8 * r, params.queries.count - 1);
      q[r] = load_row_fragment(base.q.row(batch, head, rows[r].token), base.row_chunks);
    }
    const KeyStream keys = {params, batch, base.key_head(head), 0, base.keys.tokens};
    keys.for_each_stage([&](const ExactStage& stage, int first) { attend_stage(rows, q, stage, base.scale, first); });
    UNROLL
    for (int r = 0; r < 2; r++) {
      const float row_sum = warp_reduce<1, 4>(rows[r].row_sum, Sum());
      if (upper + 8 * r < params.queries.count)
        StoredRow::waiting(params, batch, head, rows[r].token).store(rows[r], row_sum);
    }
  }
}
