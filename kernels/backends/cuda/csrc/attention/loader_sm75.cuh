// Brings tiles into Turing's shared memory, which has room for only one. During each phase, the first warpgroup holds
// in registers what its next phase will read, and it stores that at the end. The second warpgroup is then in the phase
// before, so neither is reading that part of the tile.
#pragma once
#include "attention/phases.cuh"
#include "attention/scheduler.cuh"

struct TileLoader {
  static constexpr int STRIDE = 16 * WARPGROUP_THREADS;
  static_assert(TILE_HEADER_OFFSET == 2 * TILE_V_OFFSET && TILE_V_OFFSET % STRIDE == 0, "K and V must share `copy`");
  static_assert(TILE_BYTES - TILE_HEADER_OFFSET <= STRIDE, "The header and the bias must be a chunk a thread");

  const Params& params;
  u32 first_tile;
  int num_steps;
  const int warpgroup = warpgroup_index();
  StagedCopy<TILE_V_OFFSET / STRIDE> copy;

  DEV static u32 stage(int step) { return smem_base(); }
  DEV static u32 place(int offset) { return smem_base() + offset + 16 * threadIdx.x; }
  DEV static bool copies_header() { return TILE_HEADER_OFFSET + 16 * threadIdx.x < TILE_BYTES; }
  DEV const char* source(u32 n_block, int offset) const {
    return params.tiles + (u64)(first_tile + n_block) * TILE_BYTES + offset + 16 * threadIdx.x;
  }

  DEV void load_k(int step, u32 n_block) {
    if (warpgroup == 0 && step < num_steps) copy.load(source(n_block, 0), STRIDE);
  }

  DEV void begin_qk(int step, u32 n_block, u32 next_n_block) {
    if (warpgroup == 0) copy.store(place(0), STRIDE);
    named_barrier_sync<THREADS>();
    if (copies_header()) copy.load(source(n_block, TILE_HEADER_OFFSET), STRIDE, 1);
  }

  DEV void begin_softmax(u32 n_block) {
    // A loop of one turn or none, because without a branch here ptxas moves MMAs into the next phase.
    _Pragma("unroll 1")
    for (int turn = warpgroup; turn < 1; turn++) {
      if (copies_header()) copy.store(place(TILE_HEADER_OFFSET), STRIDE, 1);
    }
    named_barrier_sync<THREADS>();
    if (warpgroup == 0) copy.load(source(n_block, TILE_V_OFFSET), STRIDE);
  }

  DEV void begin_pv(int step, u32 next_n_block) {
    if (warpgroup == 0) copy.store(place(TILE_V_OFFSET), STRIDE);
    named_barrier_sync<THREADS>();
    load_k(step + 1, next_n_block);
  }
};
