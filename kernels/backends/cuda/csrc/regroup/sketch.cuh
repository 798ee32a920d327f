// Sketches the tokens, where attend_exact_rows has not. A CTA takes SKETCH_TOKENS tokens of one head.
#pragma once
#include "regroup/params.cuh"

static_assert(SKETCH_THREADS % 32 == 0, "SKETCH_THREADS must be whole warps");

KERNEL(SKETCH_THREADS)
void sketch_tokens(const __grid_constant__ RegroupParams params) {
  wait_for_earlier_kernels();
  __shared__ Projection of_queries, of_keys;
  const HeadPart at(params);
  copy_to_smem<SKETCH_THREADS>(of_queries, at.sample->of_queries);
  copy_to_smem<SKETCH_THREADS>(of_keys, at.sample->of_keys);
  __syncthreads();
  const int query_head = params.sorts_keys ? at.head * (params.heads / params.key_heads) : at.head;
  const int end = min((at.index + 1) * SKETCH_TOKENS, params.sorted().count);
  _Pragma("unroll 1")
  for (int first = at.index * SKETCH_TOKENS + threadIdx.x / 32 * 8; first < end; first += SKETCH_THREADS / 4) {
    const int token = min(first + (int)threadIdx.x % 32 / 4, end - 1);
    const int chunks = params.row_chunks;
    const RowFragment q = load_row_fragment(params.q.row(at.batch, query_head, token), params.sorts_queries * chunks);
    const RowFragment k = load_row_fragment(params.k.row(at.batch, at.key_head, token), params.sorts_keys * chunks);
    LaneSketches sketches;
    if (params.sorts_queries) sketches.add(false, of_queries, q);
    if (params.sorts_keys) sketches.add(true, of_keys, k);
    sketches.store(at.sketches + first, end - first);
  }
}
