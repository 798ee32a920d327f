// The two GEMMs of a packed tile, with ldmatrix and mma.sync. Addresses are in the shared window.
#pragma once
#include "layout/kv_tile.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

// Two by two core matrices, as the B operands of two neighbouring tiles of columns.
template <typename Layout>
DEV void ldmatrix_x4(u32 (&b)[4], u32 address) {
  const u32 lane = threadIdx.x % 32;
  const u32 row = lane % 8 * 16 + lane / 8 % 2 * Layout::K_STRIDE + lane / 16 * Layout::N_STRIDE;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
               : "r"(address + row));
}

static_assert(!TURING || PV == PV_INT8, "PV must be PV_INT8 on Turing");

// Each GEMM has N_TILES tiles of eight columns, and each tile has ACC_REGISTERS accumulators that start at ACC_INIT.
struct MmaQK : KLayout {
  static constexpr int N_TILES = BLOCK_N / 8;
  static constexpr int ACC_REGISTERS = 4;
  static constexpr int ACC_INIT = MAGIC_BITS;

  DEV static void mma(u32* c, const u32* a, const u32* b) { mma_m16n8k32(c, a, b); }
};

struct MmaPV : VLayout {
  static constexpr int N_TILES = PV_CHANNELS / 8;
  static constexpr int ACC_REGISTERS = HALF_ACCUMULATOR ? 2 : 4;
  static constexpr int ACC_INIT = PV == PV_INT8 ? MAGIC_BITS : 0;

#if PV == PV_INT8
  DEV static void mma(u32* c, const u32* a, const u32* b) { MMA_SYNC_INT8("s32.u8.s8.s32"); }
#elif PV == PV_FP16
  DEV static void mma(float* c, const u32* a, const u32* b) { MMA_SYNC("m16n8k16.row.col.f32.f16.f16.f32", "f"); }
#elif PV == PV_FP16_HALF
  DEV static void mma(u32* c, const u32* a, const u32* b) { MMA_SYNC_HALF("m16n8k16.row.col.f16.f16.f16.f16"); }
#elif PV == PV_FP8 && __CUDA_ARCH__ >= 1200
  // GeForce cards halve the rate of plain FP8 with an fp32 accumulator, but not that of block-scaled FP8.
  DEV static void mma(float* c, const u32* a, const u32* b) {
    constexpr u32 UNIT_SCALES = 0x7F7F7F7F;
    asm volatile(
        "mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.e4m3.e4m3.f32.ue8m0"
        " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, {%10}, {0, 0}, {%10}, {0, 0};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : MMA_INPUTS, "r"(UNIT_SCALES));
  }
#elif PV == PV_FP8
  DEV static void mma(float* c, const u32* a, const u32* b) { MMA_SYNC("m16n8k32.row.col.f32.e4m3.e4m3.f32", "f"); }
#elif PV == PV_FP8_HALF
  DEV static void mma(u32* c, const u32* a, const u32* b) { MMA_SYNC_HALF("m16n8k32.row.col.f16.e4m3.e4m3.f16"); }
#endif
};

// acc += A times the transpose of B, over 32 bytes of their rows. A is a warp's 16 rows, in registers. B is core
// matrices in shared memory. All tiles of columns advance together, so that no MMA waits for the one before it.
template <typename Mma, typename Acc>
DEV void gemm_step(Acc* acc, const u32* a, u32 b_smem, int k_step) {
  UNROLL
  for (int n = 0; n < Mma::N_TILES; n += 2) {
    u32 b[4];
    ldmatrix_x4<Mma>(b, b_smem + n * Mma::N_STRIDE + 2 * k_step * Mma::K_STRIDE);
    Mma::mma(acc + n * Mma::ACC_REGISTERS, a, b);
    Mma::mma(acc + (n + 1) * Mma::ACC_REGISTERS, a, b + 2);
  }
}

// scores = Q K^T, for the packed tile at `tile`. Q comes a step at a time, which spares registers.
template <typename Queries>
DEV void gemm_qk(Scores& scores, const Queries& q, u32 tile) {
  UNROLL
  for (u32& score : scores)
    score = MmaQK::ACC_INIT;
  UNROLL
  for (int k_step = 0; k_step < HEAD_DIM / 32; k_step++) {
    u32 a[4];
    q.load_operand(a, k_step);
    gemm_step<MmaQK>(scores, a, tile, k_step);
  }
}

// acc = one part of P V. The last is followed by P times ones, which is its row sums.
DEV void gemm_pv(TileAcc& acc, const Probs& probs, u32 tile, int part = 0) {
  UNROLL
  for (auto& sum : acc)
    sum = MmaPV::ACC_INIT;
  UNROLL
  for (int k_step = 0; k_step < BLOCK_N * V_BYTES / 32; k_step++)
    gemm_step<MmaPV>(acc, probs + 4 * k_step, tile + TILE_V_OFFSET + part * V_PART_BYTES, k_step);
  constexpr u32 E4M3_ONES = 0x38383838;
  const u32 ones[2] = {E4M3_ONES, E4M3_ONES};
  if (ROW_SUM_BY_MMA && part == PV_PARTS - 1) {
    UNROLL
    for (int i = 0; i < LANE_SCORES / 4; i += 4)
      MmaPV::mma(acc + MmaPV::N_TILES * MmaPV::ACC_REGISTERS, probs + i, ones);
  }
}
