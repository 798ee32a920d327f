// Loads a lane's two rows of Q and quantises them to INT8 A operands.
#pragma once
#include "attention/scheduler.cuh"
#include "layout/hadamard.cuh"

// Returns each row's q_scale_log2: see quantise_q.
template <typename Work>
DEV float2 load_and_quantise_q(const Params& params, const Work& work, u32 (&operands)[HEAD_DIM / 8],
                               float min_scale_log2 = 0) {
  RowFragment rows[2];
  UNROLL
  for (int r = 0; r < 2; r++)
    rows[r] = load_row_fragment(work.q_row(params, lane_row() + 8 * r), params.row_chunks);
  return quantise_q(operands, rows, params.scale, min_scale_log2);
}

// Each thread has 16 bytes in a row: the first row for its scales, and the others for its operands.
constexpr int Q_SMEM_ROW_BYTES = 16 * 2 * BLOCK_M;
constexpr int Q_SMEM_BYTES = Q_IN_SMEM * (HEAD_DIM / 32 + 1) * Q_SMEM_ROW_BYTES;
static_assert(SMEM_BYTES % 32 == 0, "SMEM_BYTES must be a multiple of 32: is_odd_lane reads an address");

// A thread's quantised queries. Where there are too few registers to hold them through a tile (Q_IN_SMEM), they wait at
// the end of shared memory. wgmma reloads them all between tiles, and mma.sync takes one operand at a time.
struct QFragment {
  // The shuffle changes nothing, but keeps the compiler from recomputing this at every tile.
  const u32 smem = __shfl_sync(FULL_MASK, smem_base() + SMEM_BYTES - Q_SMEM_BYTES + 16 * threadIdx.x, threadIdx.x);
  u32 operands[HEAD_DIM / 8];
  float2 scale_in_registers;

  DEV void store_to_smem(float2 q_scale_log2) {
    scale_in_registers = q_scale_log2;
    if (!Q_IN_SMEM) return;
    const u32 words[4] = {__float_as_uint(q_scale_log2.x), __float_as_uint(q_scale_log2.y)};
    st_shared_b32x4(smem, words);
    UNROLL
    for (int i = 0; i < HEAD_DIM / 32; i++)
      st_shared_b32x4(smem + (i + 1) * Q_SMEM_ROW_BYTES, operands + 4 * i);
  }

  DEV void reload_from_smem() {
    if (Q_IN_SMEM) {
      UNROLL
      for (int i = 0; i < HEAD_DIM / 32; i++)
        ld_shared_b32x4(operands + 4 * i, smem + (i + 1) * Q_SMEM_ROW_BYTES);
    }
  }

  // The A operand of 32 channels.
  DEV void load_operand(u32 (&a)[4], int k_step) const {
    if (Q_IN_SMEM) {
      ld_shared_b32x4(a, smem + (k_step + 1) * Q_SMEM_ROW_BYTES);
    } else {
      UNROLL
      for (int i = 0; i < 4; i++)
        a[i] = operands[4 * k_step + i];
    }
  }

  DEV float2 scale_log2() const { return Q_IN_SMEM ? ld_shared_f32x2(smem) : scale_in_registers; }

  DEV bool is_odd_lane() const { return smem & 16; }
};
