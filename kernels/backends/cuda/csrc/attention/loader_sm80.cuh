// Brings tiles into two stages of shared memory with cp.async. The first warpgroup does the copying: each part of the
// next tile, once the last warpgroup has left that part's place.
#pragma once
#include "attention/phases.cuh"
#include "attention/scheduler.cuh"

// What each phase reads of a tile.
enum TilePart { PART_K, PART_HEADER_AND_BIAS, PART_V };

struct TileLoader {
  const Params& params;
  u32 first_tile;  // an index, because a pointer would take two registers
  int num_steps;
  const int warpgroup = warpgroup_index();

  DEV static u32 stage(int step) { return smem_base() + step % STAGES * TILE_BYTES; }

  // Commits one group of copies, which is empty past the last step.
  template <TilePart PART>
  DEV void load_async(int step, u32 n_block) const {
    constexpr int BEGIN = PART == PART_K ? 0 : PART == PART_V ? TILE_V_OFFSET : TILE_HEADER_OFFSET;
    constexpr int END = PART == PART_K ? TILE_V_OFFSET : PART == PART_V ? TILE_HEADER_OFFSET : TILE_BYTES;
    constexpr int STRIDE = 16 * WARPGROUP_THREADS;
    static_assert(PART != PART_V || (END - BEGIN) % (2 * STRIDE) == 0, "V must be whole turns of its loop");
    if (warpgroup == 0 && step < num_steps) {
      // Computed afresh, because the main loop has no registers for the addresses.
      const u32 own = 16 * opaque(threadIdx.x);
      const char* src = params.tiles + (u64)(first_tile + n_block) * TILE_BYTES + own;
      const auto copy = [&](int offset) { cp_async_16(stage(step) + own + offset, src + offset); };
      if constexpr (PART == PART_V) {
        // A loop, because without a branch here ptxas moves the softmax into the next phase, and spills.
        _Pragma("unroll 1")
        for (int offset = BEGIN; offset < END; offset += 2 * STRIDE) {
          copy(offset);
          copy(offset + STRIDE);
        }
      } else {
        UNROLL
        for (int offset = BEGIN; offset < END; offset += STRIDE) {
          if (offset + STRIDE <= END || offset + own < END) copy(offset);
        }
      }
    }
    cp_async_commit();
  }

  // Waits for this tile's K, header and bias, and starts loading the next K.
  DEV void begin_qk(int step, u32 n_block, u32 next_n_block) const {
    cp_async_wait<1>();
    barrier_after_mmas(warpgroup);
    load_async<PART_K>(step + 1, next_n_block);
  }

  // With three warpgroups at head_dim 128, ptxas has too few registers to hold many MMAs back.
  DEV void begin_softmax(u32 n_block) const {
    if (WARPGROUPS == 3 && HEAD_DIM == 128) {
      named_barrier_sync<THREADS>();
    } else {
      barrier_after_mmas(warpgroup);
    }
  }

  // Waits for this tile's V, and starts loading the rest of the next tile.
  DEV void begin_pv(int step, u32 next_n_block) const {
    cp_async_wait<1>();
    named_barrier_sync<THREADS>();
    load_async<PART_HEADER_AND_BIAS>(step + 1, next_n_block);
    load_async<PART_V>(step + 1, next_n_block);
  }
};
