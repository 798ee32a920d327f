// Streams a range of a head's keys and values through shared memory, for attention in 16 bits.
#pragma once
#include "sparse/exact_attention.cuh"

struct StreamStage : ExactStage {
  Chunk q[EXACT_STEP_KEYS][ROW_CHUNKS];

  // The swizzle spreads two neighbouring quads over the banks.
  DEV static int q_chunk(int row, int chunk) { return chunk ^ row % 2 * 4; }
};
static_assert(2 * sizeof(StreamStage) == EXACT_SMEM_BYTES, "config.py must agree");

struct KeyStream {
  const SparseParams& params;
  int batch, key_head;
  int first_key, end_key;
  int query_head = -1;  // whose queries of the same tokens are also loaded

  // Calls `use(stage, first)` for each EXACT_STEP_KEYS keys in turn.
  template <typename Use>
  DEV void for_each_stage(Use use) const {
    _Pragma("unroll 1")
    for (int step = -1; first_key + step * EXACT_STEP_KEYS < end_key; step++) {
      const int next = first_key + (step + 1) * EXACT_STEP_KEYS;
      cp_async_wait<0>();
      __syncthreads();
      StreamStage& free_stage = dynamic_smem<StreamStage>()[~step & 1];
      if (next + EXACT_STEP_KEYS <= end_key && !params.base.key_bias.data && params.base.row_chunks == ROW_CHUNKS) {
        load_async<true>(free_stage, next);
      } else if (next < end_key) {
        load_async<false>(free_stage, next);
      }
      cp_async_commit();
      if (step >= 0) use(dynamic_smem<StreamStage>()[step & 1], next - EXACT_STEP_KEYS);
    }
  }

  // Hidden keys, and channels that pad a narrow head, read as the means: they are finite, and widen no range.
  // READS_ALL says that the stage has neither, and no bias.
  template <bool READS_ALL>
  DEV void load_async(StreamStage& stage, int first) const {
    constexpr int ROW_STRIDE = EXACT_THREADS / ROW_CHUNKS;
    const Params& base = params.base;
    const int chunk = opaque(threadIdx.x) % ROW_CHUNKS;
    const int first_row = opaque(threadIdx.x) / ROW_CHUNKS;
    const char* k = base.k.row(batch, key_head, first + first_row) + 16 * chunk;
    const char* v = base.v.row(batch, key_head, first + first_row) + 16 * chunk;
    const char* key_bias = base.key_bias.row(batch, key_head, first + first_row);
    const char* q = base.q.row(batch, query_head, first + first_row) + 16 * chunk;
    const HeadSample& means = params.samples[params.key_head_index(opaque(batch), key_head)];
    UNROLL
    for (int i = 0; i < EXACT_STEP_KEYS; i += ROW_STRIDE) {
      const int key = first_row + i;
      float bias = READS_ALL || first + key < end_key ? 0 : MINUS_INFINITY;
      if (!READS_ALL && base.key_bias.data && bias == 0) bias = __ldg((const float*)key_bias + i);
      const bool is_read = READS_ALL || (bias != MINUS_INFINITY && chunk < base.row_chunks);
      cp_async_16(smem_address(&stage.k[key][chunk]), is_read ? k : (const char*)(means.of_keys.mean + chunk));
      cp_async_16(smem_address(&stage.v[key][chunk]), is_read ? v : (const char*)(means.v_mean + chunk));
      if (query_head >= 0) {
        const u32 place = smem_address(&stage.q[key][stage.q_chunk(key, chunk)]);
        cp_async_16(place, is_read ? q : (const char*)(means.of_queries.mean + chunk));
      }
      if (chunk == 0) stage.bias[key] = bias;
      q += ROW_STRIDE * base.q.token_bytes;
      k += ROW_STRIDE * base.k.token_bytes;
      v += ROW_STRIDE * base.v.token_bytes;
    }
  }
};
