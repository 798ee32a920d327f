// Gathers units into two stages of shared memory, on the schedule of attention/loader_sm80.cuh.
#pragma once
#include "sparse/unit_copier.cuh"

struct UnitLoader : UnitCopier {
  float next_bias;

  // Each of these two commits one group of copies, which is empty past the last step.
  // The first returns the bias of the thread's key, and the second stores it.
  DEV float load_k_async(int step, u32 entry) const {
    float bias = 0;
    if (loads(step)) {
      const int unit = params.unit_of(entry);
      const u32 place = smem_base() + stage_offset(step) + slot() * K_UNIT_BYTES + key() * 16;
      UNROLL
      for (int offset = 0; offset < K_UNIT_BYTES; offset += 16 * UNIT)
        cp_async_16(place + offset, packed.k(unit) + key() * 16 + offset);
      if (step >= list.first_biased_step) bias = __ldg(packed.bias(unit) + key());
    }
    cp_async_commit();
    return bias;
  }

  DEV void load_v_async(int step, u32 entry, float bias) const {
    if (loads(step)) {
      const char* src = packed.v(params.unit_of(entry)) + key() * 16;
      const u32 place = smem_base() + stage_offset(step) + TILE_V_OFFSET + slot() * V_UNIT_BYTES + key() * 16;
      // A loop, because without a branch here ptxas moves the softmax into the next phase.
      _Pragma("unroll 1")
      for (int offset = 0; offset < V_UNIT_BYTES; offset += 4 * 16 * UNIT) {
        UNROLL
        for (int i = 0; i < 4; i++)
          cp_async_16(place + offset + i * 16 * UNIT, src + offset + i * 16 * UNIT);
      }
      float* biases = dynamic_smem<float>(stage_offset(step) + TILE_BIAS_OFFSET);
      biases[UNIT * slot() + key()] = is_masked(entry, key()) ? MINUS_INFINITY : bias;
    }
    cp_async_commit();
  }

  DEV void load_first(u32 entry) const { load_v_async(0, entry, load_k_async(0, entry)); }

  // Waits for this tile's K, and starts loading the next K.
  DEV void begin_qk(int step, u32 next_entry) {
    cp_async_wait<1>();
    named_barrier_sync<THREADS>();
    next_bias = load_k_async(step + 1, next_entry);
  }

  DEV void begin_softmax() const { barrier_after_mmas(warpgroup); }

  // Waits for this tile's V, and starts loading the rest of the next tile.
  DEV void begin_pv(int step, u32 next_entry) const {
    cp_async_wait<1>();
    named_barrier_sync<THREADS>();
    load_v_async(step + 1, next_entry, next_bias);
  }
};
