// Conversions between floats and the types that the tensor cores take, a register at a time.
#pragma once
#include "ptx/common.cuh"

// Adding this to a float leaves the nearest integer in its low bits, and the other way round.
constexpr float MAGIC = 0x1.8p23f;
constexpr u32 MAGIC_BITS = 0x4B400000;

// Pairs of the inputs' type.
constexpr u32 ONES_X2 = BF16 ? 0x3F803F80 : 0x3C003C00;
constexpr u32 INFINITIES_X2 = BF16 ? 0x7F807F80 : 0x7C007C00;

DEV float2 unpack_f16x2(u32 pair) {
  float2 wide;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(wide.x), "=f"(wide.y)
      : "r"(pair));
  return wide;
}

#if TURING
#include "ptx/convert_sm75.cuh"
#else
// Rounds to the inputs' type. Saturates, because an average of values near fp16's limit can be rounded past it.
DEV u32 pack_x2(float low, float high) {
  u32 pair;
  asm("cvt.rn.satfinite." ELEMENT "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// Whatever the inputs' type. It keeps NaN.
DEV u32 max_bf16x2(u32 a, u32 b) {
  u32 y;
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
  return y;
}

// These three work on pairs of the inputs' type, and keep NaN.
DEV u32 max_x2(u32 a, u32 b) {
  u32 y;
  asm("max.NaN." ELEMENT "x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
  return y;
}

DEV u32 min_x2(u32 a, u32 b) {
  u32 y;
  asm("min.NaN." ELEMENT "x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
  return y;
}

DEV u32 fma_x2(u32 a, u32 b, u32 c) {
  u32 y;
  asm("fma.rn." ELEMENT "x2 %0, %1, %2, %3;" : "=r"(y) : "r"(a), "r"(b), "r"(c));
  return y;
}

DEV u32 pack_f16x2(const float* x) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x[0]), "f"(x[1]));
  return pair;
}
#endif

// Ampere has no subtraction of bf16.
DEV u32 difference_x2(u32 a, u32 b) { return fma_x2(b, ONES_X2 | 0x80008000, a); }

DEV u32 pack_low_bytes(u32 a, u32 b, u32 c, u32 d) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

// The caller keeps x times factor within a byte's range.
DEV u32 pack_int8x4(const float* x, float factor = 1) {
  u32 bits[4];
  UNROLL
  for (int i = 0; i < 4; i++)
    bits[i] = __float_as_uint(fmaf(x[i], factor, MAGIC));
  return pack_low_bytes(bits[0], bits[1], bits[2], bits[3]);
}

// NVRTC 12.1 has no __dp4a.
DEV int dot_int8x4(u32 a, u32 b, int sum = 0) {
  asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(sum));
  return sum;
}

// These two need Ada or later.
DEV u32 pack_e4m3x4(const float* x) {
  u32 bytes;
  asm("{.reg .b16 l, h;"
      " cvt.rn.satfinite.e4m3x2.f32 l, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
      " mov.b32 %0, {l, h};}"
      : "=r"(bytes)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  return bytes;
}

DEV float sum_e4m3x4(u32 bytes) {
  u32 low, high;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h;}"
      : "=r"(low), "=r"(high)
      : "r"(bytes));
  const float2 a = unpack_f16x2(low);
  const float2 b = unpack_f16x2(high);
  return (a.x + a.y) + (b.x + b.y);
}
