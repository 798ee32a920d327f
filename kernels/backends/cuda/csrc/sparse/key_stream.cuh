// Streams a range of a head's keys and values through shared memory, for attention in 16 bits.
#pragma once
#include "sparse/exact_attention.cuh"

static_assert(EXACT_STAGES * sizeof(ExactStage) == EXACT_SMEM_BYTES, "config.py must agree");

struct KeyStream {
  const SparseParams& params;
  int batch, key_head;
  int first_key, end_key;

  DEV const HeadSample& sample() const { return params.samples[params.key_head_index(opaque(batch), key_head)]; }

  // Calls `use(stage, first)` for each EXACT_STEP_KEYS keys in turn.
  template <typename Use>
  DEV void for_each_stage(Use use) const {
    _Pragma("unroll 1")
    for (int step = 1 - EXACT_STAGES; first_key + step * EXACT_STEP_KEYS < end_key; step++) {
      const int first = first_key + step * EXACT_STEP_KEYS;
      const int ahead = first + (EXACT_STAGES - 1) * EXACT_STEP_KEYS;
      cp_async_wait<EXACT_STAGES - 2>();
      __syncthreads();
      ExactStage& free_stage = dynamic_smem<ExactStage>()[(step + EXACT_STAGES - 1) % EXACT_STAGES];
      if (ahead + EXACT_STEP_KEYS <= end_key && !params.base.key_bias.data && params.base.row_chunks == ROW_CHUNKS) {
        load_async<true>(free_stage, ahead);
      } else if (ahead < end_key) {
        load_async<false>(free_stage, ahead);
      }
      cp_async_commit();
      if (step >= 0) use(dynamic_smem<ExactStage>()[step % EXACT_STAGES], first);
    }
  }

  // Hidden keys, and channels that pad a narrow head, read as the means: they are finite, and widen no range.
  template <bool HAS_NEITHER>
  DEV void load_async(ExactStage& stage, int first) const {
    constexpr int ROW_STRIDE = EXACT_THREADS / ROW_CHUNKS;
    const Params& base = params.base;
    const int chunk = opaque(threadIdx.x) % ROW_CHUNKS;
    const int first_row = opaque(threadIdx.x) / ROW_CHUNKS;
    const char* k = base.k.row(batch, key_head, first + first_row) + 16 * chunk;
    const char* v = base.v.row(batch, key_head, first + first_row) + 16 * chunk;
    const char* key_bias = base.key_bias.row(batch, key_head, first + first_row);
    const HeadSample& means = sample();
    UNROLL
    for (int i = 0; i < EXACT_STEP_KEYS; i += ROW_STRIDE) {
      const int key = first_row + i;
      float bias = HAS_NEITHER || first + key < end_key ? 0 : MINUS_INFINITY;
      if (!HAS_NEITHER && base.key_bias.data && bias == 0) bias = __ldg((const float*)key_bias + i);
      const bool is_read = HAS_NEITHER || (bias != MINUS_INFINITY && chunk < base.row_chunks);
      cp_async_16(smem_address(&stage.k[key][chunk]), is_read ? k : (const char*)(means.of_keys.mean + chunk));
      cp_async_16(smem_address(&stage.v[key][chunk]), is_read ? v : (const char*)(means.v_mean + chunk));
      if (chunk == 0) stage.bias[key] = bias;
      k += ROW_STRIDE * base.k.token_bytes;
      v += ROW_STRIDE * base.v.token_bytes;
    }
  }
};
