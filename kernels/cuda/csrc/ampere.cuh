// Thin wrappers of the asynchronous copies and warp-level products of Ampere and later cards.
#pragma once
#include "tile.cuh"

DEV void copy_16_bytes(u32 target, const char* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}
DEV void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
DEV void wait_for_all_but_the_latest_copy() { asm volatile("cp.async.wait_group 1;" ::: "memory"); }
// Unlike __syncthreads, it may be reached from different places in the code.
template <int THREADS> DEV void meet() { asm volatile("barrier.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// Four cores in a row, as the second operands of two products.
DEV void load_cores(u32 (&b)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(address + threadIdx.x % 32 * 16));
}

#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])
#define MULTIPLY(types, kind) \
  asm volatile("mma.sync.aligned." types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+" kind(c[0]), "+" kind(c[1]), "+" kind(c[2]), "+" kind(c[3]) : INPUTS)

struct QueriesByKeys {
  static constexpr int ROWS_OF_CORES = TILE_KEYS / 8, REGISTERS = 4, START = MAGIC_BITS;
  DEV static void multiply(u32* c, const u32* a, const u32* b) { MULTIPLY("m16n8k32.row.col.s32.s8.s8.s32", "r"); }
};

struct WeightsByValues {
  static constexpr int ROWS_OF_CORES = HEAD_DIM / 8, REGISTERS = PV == FP8_HALF ? 2 : 4, START = PV == INT8 ? MAGIC_BITS : 0;
#if PV == INT8
  DEV static void multiply(u32* c, const u32* a, const u32* b) { MULTIPLY("m16n8k32.row.col.s32.u8.s8.s32", "r"); }
#elif PV == FP16
  DEV static void multiply(float* c, const u32* a, const u32* b) { MULTIPLY("m16n8k16.row.col.f32.f16.f16.f32", "f"); }
#elif PV == FP8
  DEV static void multiply(float* c, const u32* a, const u32* b) { MULTIPLY("m16n8k32.row.col.f32.e4m3.e4m3.f32", "f"); }
#else
  DEV static void multiply(u32* c, const u32* a, const u32* b) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.f16.e4m3.e4m3.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
        : "+r"(c[0]), "+r"(c[1]) : INPUTS);
  }
#endif
};

// results = a warp's 16 rows, `operands`, times the transpose of the matrix of cores at `matrix`.
template <typename Product, typename Result, int RESULTS, int OPERANDS>
DEV void multiply(Result (&results)[RESULTS], const u32 (&operands)[OPERANDS], u32 matrix) {
  constexpr int CORES_PER_ROW = OPERANDS / 2, TOGETHER = 4;
  UNROLL for (int i = 0; i < RESULTS; i++) results[i] = Product::START;
  // Several rows of cores advance together, so that no product waits for the one before it.
  UNROLL for (int first = 0; first < Product::ROWS_OF_CORES; first += TOGETHER)
    UNROLL for (int core = 0; core < CORES_PER_ROW; core += 4) {
      u32 b[TOGETHER][4];
      UNROLL for (int n = 0; n < TOGETHER; n++) load_cores(b[n], matrix + ((first + n) * CORES_PER_ROW + core) * CORE_BYTES);
      UNROLL for (int half = 0; half < 2; half++)
        UNROLL for (int n = 0; n < TOGETHER; n++)
          Product::multiply(results + (first + n) * Product::REGISTERS, operands + 2 * core + 4 * half, b[n] + 2 * half);
    }
}

DEV void multiply_by_values(TileSums& sums, const Weights& weights, u32 tile) {
  multiply<WeightsByValues>(sums, weights, tile + TILE_V);
  const u32 ones[2] = {PV == FP16 ? 0x3C003C00 : 0x38383838, PV == FP16 ? 0x3C003C00 : 0x38383838};
  if constexpr (SUM_IN_PRODUCT)
    UNROLL for (int i = 0; i < SCORES / 4 * VALUE_BYTES; i += 4)
      WeightsByValues::multiply(sums + WeightsByValues::ROWS_OF_CORES * WeightsByValues::REGISTERS, weights + i, ones);
}
