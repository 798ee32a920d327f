// Reads a mask that differs between queries once, for all the heads that share it. It finds the tiles that are wholly
// hidden or wholly visible, packs the others, and marks the keys that some query sees. A CTA takes a tile.
#pragma once
#include "layout/params.cuh"

// params.py mirrors this.
struct MaskParams {
  View mask;
  i64 key_bytes;
  View row_shifts;  // of an additive mask, a float per row: its largest value
  View tile_kinds;  // these three are as block_mask, mask_tiles and key_bias in Params
  View mask_tiles;
  View key_bias;  // starts as -inf
  int type;       // one of the MASK_ macros
  int heads;      // of the mask
  int heads_per_key_head;
  int queries, keys;
  int causal;
};

// The spare columns spread the rows over the banks.
typedef u16 WarpBiases[16][BLOCK_N + 8];

template <int TYPE>
DEV float load_mask_element(const char* address) {
  if (TYPE == MASK_BOOL) return __ldg((const u8*)address) ? 0 : MINUS_INFINITY;
  if (TYPE == MASK_FLOAT16) return unpack_f16x2(__ldg((const u16*)address)).x;
  if (TYPE == MASK_BFLOAT16) return __uint_as_float(__ldg((const u16*)address) << 16);
  return __ldg((const float*)address);
}

struct MaskReader {
  const MaskParams& params;
  int batch, head, m_block, n_block;
  bool shows_some = false;
  bool changes_some = false;

  // Rows past the end repeat the last query, and keys past the end are hidden.
  template <int TYPE>
  DEV void read(WarpBiases& biases) {
    const int lane = threadIdx.x % 32;
    const int first_query = m_block * MASK_BLOCK_M + warp_index() * 16;
    const auto query_of = [&](int row) { return min(first_query + row, params.queries - 1); };
    const float own_shift =
        TYPE == MASK_BOOL ? 0 : __ldg((const float*)params.row_shifts.row(batch, head, query_of(lane % 16)));
    float values[BLOCK_N / 32][16];
    UNROLL
    for (int row = 0; row < 16; row++) {
      const char* elements = params.mask.row(batch, head, query_of(row));
      UNROLL
      for (int i = 0; i < BLOCK_N / 32; i++) {
        const int key = min(n_block * BLOCK_N + 32 * i + lane, params.keys - 1);
        values[i][row] = load_mask_element<TYPE>(elements + key * params.key_bytes);
      }
    }

    UNROLL
    for (int i = 0; i < BLOCK_N / 32; i++) {
      const int key = n_block * BLOCK_N + 32 * i + lane;
      bool is_seen = false;
      UNROLL
      for (int row = 0; row < 16; row++) {
        const float bias = values[i][row] - __shfl_sync(FULL_MASK, own_shift, row);
        const bool is_hidden = bias <= HIDDEN_BIAS || key >= params.keys || (params.causal && key > query_of(row));
        const float bias_log2[2] = {is_hidden ? MINUS_INFINITY : bias * LOG2_E};
        biases[row][32 * i + lane] = pack_f16x2(bias_log2);
        is_seen |= !is_hidden;
        changes_some |= is_hidden || bias != 0;
      }
      if (is_seen) *(float*)params.key_bias.row(batch, head / params.heads_per_key_head, key) = 0;
      shows_some |= is_seen;
    }
  }
};

KERNEL(MASK_THREADS, 2)
void pack_mask(const __grid_constant__ MaskParams params) {
  wait_for_earlier_kernels();
  __shared__ __align__(16) WarpBiases of_warps[MASK_THREADS / 32];
  WarpBiases& biases = of_warps[threadIdx.x / 32];
  const int tiles = ceil_div(params.keys, BLOCK_N);
  const int m_blocks = ceil_div(params.queries, MASK_BLOCK_M);
  const int head_index = blockIdx.x / tiles / m_blocks;
  MaskReader at = {params, head_index / params.heads, head_index % params.heads, (int)blockIdx.x / tiles % m_blocks,
                   (int)blockIdx.x % tiles};
  if (params.type == MASK_BOOL) at.read<MASK_BOOL>(biases);
  if (params.type == MASK_FLOAT16) at.read<MASK_FLOAT16>(biases);
  if (params.type == MASK_BFLOAT16) at.read<MASK_BFLOAT16>(biases);
  if (params.type == MASK_FLOAT32) at.read<MASK_FLOAT32>(biases);

  const bool shows_some = __syncthreads_or(at.shows_some);
  const bool changes_some = __syncthreads_or(at.changes_some);
  const TileKind kind = !shows_some ? TILE_HIDDEN : changes_some ? TILE_MIXED : TILE_VISIBLE;
  if (threadIdx.x == 0) params.tile_kinds.row(at.batch, at.head, at.m_block)[at.n_block] = kind;
  if (kind != TILE_MIXED) return;

  MaskTile& tile = ((MaskTile*)params.mask_tiles.row(at.batch, at.head, at.m_block))[at.n_block];
  const auto word = [&](int n) {
    return ((const u32*)biases[threadIdx.x % 32 / 4 + n % 2 * 8])[n / 2 * 4 + threadIdx.x % 4];
  };
  UNROLL
  for (int i = 0; i < LANE_MASK_WORDS / 4; i++)
    tile.words[i][threadIdx.x] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
}
