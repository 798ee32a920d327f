// Describes each token by its scores against the probes. A CTA takes SKETCH_TOKENS tokens of one head: its even warps
// write their features as queries, and its odd warps those as keys.
#pragma once
#include "regroup/params.cuh"

static_assert(SKETCH_THREADS % 64 == 0, "SKETCH_THREADS must be pairs of warps");

// Whether the head attends so much to each token's neighbours that no order would beat the given one.
DEV bool is_local(const RegroupParams& params, int batch, int head) {
  if (!params.rows) return false;
  const AttentionRow* rows = params.rows + ((i64)batch * params.heads + head) * params.num_rows;
  float near = 0;
  float others = 0;
  for (int i = threadIdx.x % 32; i < params.num_rows; i += 32) {
    near += rows[i].near_share;
    others += 1 - rows[i].own_share;
  }
  return warp_reduce<1, 32>(near, Sum()) > LOCAL_SHARE * warp_reduce<1, 32>(others, Sum());
}

KERNEL(SKETCH_THREADS, 512 / SKETCH_THREADS)
void sketch_tokens(const __grid_constant__ RegroupParams params) {
  const HeadPart at(params);
  const int warp = threadIdx.x / 32;
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  const int group_size = params.heads / params.key_heads;
  const int key_head = params.sorts_keys ? at.head : at.head / group_size;
  const int query_head = params.sorts_keys ? at.head * group_size : at.head;
  const bool as_keys = warp % 2;
  const View& x = as_keys ? params.k : params.q;
  const HeadSample& sample = params.samples[at.batch * params.key_heads + key_head];
  const Projection& projection = as_keys ? sample.of_keys : sample.of_queries;
  // Tokens whose sketches are all zeros keep their order.
  const bool is_used = (as_keys ? params.sorts_keys : params.sorts_queries) && !is_local(params, at.batch, query_head);
  const float scale = projection.scale;

  RowFragment probes[2];
  RowFragment rows[2];
  UNROLL
  for (int i = 0; i < 2; i++) {
    probes[i] = load_row_fragment((const char*)projection.probes[8 * i + g], ROW_CHUNKS);
    rows[i] = load_row_fragment((const char*)projection.mean, ROW_CHUNKS);
  }
  float offsets[2][4] = {};
  UNROLL
  for (int i = 0; i < 2; i++)
    add_dot_products(offsets[0] + 2 * i, offsets[1] + 2 * i, rows, probes[i]);

  const int end = min((at.index + 1) * SKETCH_TOKENS, params.sorted().count);
  _Pragma("unroll 1")
  for (int first = at.index * SKETCH_TOKENS + warp / 2 * 16; first < end; first += SKETCH_THREADS / 4) {
    float features[2][4];
    UNROLL
    for (int r = 0; r < 2; r++) {
      const char* row = x.row(at.batch, as_keys ? key_head : query_head, min(first + 8 * r + g, end - 1));
      rows[r] = load_row_fragment(row, is_used ? params.row_chunks : 0);
      UNROLL
      for (int i = 0; i < 4; i++)
        features[r][i] = -offsets[0][i];
    }
    UNROLL
    for (int i = 0; i < 2; i++)
      add_dot_products(features[0] + 2 * i, features[1] + 2 * i, rows, probes[i]);
    UNROLL
    for (int r = 0; r < 2; r++) {
      const float* own = features[r];
      const uint2 packed = {pack_x2(own[0] * scale, own[1] * scale), pack_x2(own[2] * scale, own[3] * scale)};
      const int token = first + 8 * r + g;
      if (token < end) ((uint2*)at.sketch(params, token))[4 * as_keys + t] = is_used ? packed : uint2{};
    }
  }
}
