// Rounds floats to the types that the tensor cores take, a register at a time.
#pragma once
#include "common.cuh"

DEV u32 round_to_int8(const float* four, float factor = 1) {
  u32 bits[4];
  UNROLL for (int i = 0; i < 4; i++) bits[i] = __float_as_uint(fmaf(four[i], factor, MAGIC));
  return pack_bytes(bits[0], bits[1], bits[2], bits[3]);
}

// NVRTC 12.1 has no __dp4a.
DEV int sum_of_int8(u32 bytes) { int sum; asm("dp4a.s32.s32 %0, %1, 0x01010101, 0;" : "=r"(sum) : "r"(bytes)); return sum; }

DEV u32 round_to_halves(const float* two) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(two[0]), "f"(two[1]));
  return pair;
}

// These two need Ada or later.
DEV u32 round_to_fp8(const float* four) {
  u32 bytes;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h};}"
      : "=r"(bytes) : "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
  return bytes;
}

DEV float sum_of_fp8(u32 bytes) {
  u32 low, high;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h;}"
      : "=r"(low), "=r"(high) : "r"(bytes));
  const float2 a = widen_halves(low), b = widen_halves(high);
  return (a.x + a.y) + (b.x + b.y);
}
