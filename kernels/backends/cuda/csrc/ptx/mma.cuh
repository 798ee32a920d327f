// Thin wrappers of mma.sync, in Ampere's shapes. The operands a, b and c are in the PTX manual's order.
#pragma once
#include "ptx/convert.cuh"

#define MMA_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])
#define MMA_SYNC(types, constraint)                                                                     \
  asm volatile("mma.sync.aligned." types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"       \
               : "+" constraint(c[0]), "+" constraint(c[1]), "+" constraint(c[2]), "+" constraint(c[3]) \
               : MMA_INPUTS)
#define MMA_SYNC_HALF(types)                                                          \
  asm volatile("mma.sync.aligned." types " {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};" \
               : "+r"(c[0]), "+r"(c[1])                                               \
               : MMA_INPUTS)
#if TURING
#include "ptx/sm75.cuh"
#else
#define MMA_SYNC_INT8(types) MMA_SYNC("m16n8k32.row.col." types, "r")
#endif

DEV void mma_m16n8k32(u32* c, const u32* a, const u32* b) { MMA_SYNC_INT8("s32.s8.s8.s32"); }

// Adds A B to c_upper[0..1], of row g, and c_lower[0..1], of row g + 8.
DEV void mma_m16n8k16(float* c_upper, float* c_lower, const u32* a_upper, const u32* a_lower, u32 b0, u32 b1) {
#if TURING
  const u32 b[2] = {b0, b1};
  if (BF16) {
    mma_bf16_m16n8k16(c_upper, c_lower, a_upper, a_lower, b);
  } else {
    mma_f16_m16n8k16(c_upper, c_lower, a_upper, a_lower, b);
  }
#else
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c_upper[0]), "+f"(c_upper[1]), "+f"(c_lower[0]), "+f"(c_lower[1])
      : "r"(a_upper[0]), "r"(a_lower[0]), "r"(a_upper[1]), "r"(a_lower[1]), "r"(b0), "r"(b1));
#endif
}
