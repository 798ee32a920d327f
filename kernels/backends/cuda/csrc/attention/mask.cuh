// What masks keys from a lane's two rows, beyond the bias that is packed into the tile.
#pragma once
#include "attention/scheduler.cuh"

struct TileMask {
  u32 bits[BLOCK_N / 32];  // set for a key that is masked from every row
  int causal_limit[2];     // each row's first masked key
};

DEV TileMask make_tile_mask(const Params& params, const WorkTile& work, int n_block) {
  const int summary_tile = n_block - ceil_div(work.keys.length, BLOCK_N);
  TileMask mask;
  // A summary stands only for the key tiles that were skipped.
  UNROLL
  for (int i = 0; i < BLOCK_N / 32; i++) {
    mask.bits[i] = !SUPPORTS_SPARSE || summary_tile < 0
                       ? 0
                       : __ldg(params.block_list(work.queries.batch, work.head, work.m_block) +
                               params.kept_bits_offset() + BLOCK_N / 32 * summary_tile + i);
  }
  UNROLL
  for (int r = 0; r < 2; r++) {
    mask.causal_limit[r] =
        params.causal ? work.m_block * BLOCK_M + lane_row() + 8 * r + 1 - n_block * BLOCK_N : BLOCK_N;
  }
  return mask;
}
