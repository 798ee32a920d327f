// The part of convert.cuh that Turing has no instructions for: it cannot round to bf16, round a pair, saturate, or
// compare pairs. These go through floats.
#pragma once

DEV u32 pack_f16x2(const float* x) {
  u32 pair;
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(pair)
      : "f"(x[0]), "f"(x[1]));
  return pair;
}

DEV float2 unpack_bf16x2(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)}; }

DEV float2 unpack_x2(u32 pair) { return BF16 ? unpack_bf16x2(pair) : unpack_f16x2(pair); }

// To the nearest, with ties to even. A NaN's carry would reach its sign, and leave a zero.
DEV u32 round_to_bf16(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// To the inputs' type, and past its range to infinity.
DEV u32 round_x2(float low, float high) {
  const float x[2] = {low, high};
  return BF16 ? round_to_bf16(low) | round_to_bf16(high) << 16 : pack_f16x2(x);
}

DEV u32 pack_x2(float low, float high) {
  constexpr float LARGEST = BF16 ? 0x1.FEp127f : 65504.f;
  // fminf would drop NaN.
  const auto saturated = [](float x) { return fabsf(x) > LARGEST ? copysignf(LARGEST, x) : x; };
  return round_x2(saturated(low), saturated(high));
}

// Each half of the result is a's or b's. A NaN wins.
template <typename Wins>
DEV u32 choose_x2(u32 a, u32 b, float2 wide_a, float2 wide_b, Wins wins) {
  const u32 low = wins(wide_a.x, wide_b.x) || wide_a.x != wide_a.x ? a : b;
  const u32 high = wins(wide_a.y, wide_b.y) || wide_a.y != wide_a.y ? a : b;
  return __byte_perm(low, high, 0x7610);
}

DEV u32 max_bf16x2(u32 a, u32 b) {
  return choose_x2(a, b, unpack_bf16x2(a), unpack_bf16x2(b), [](float x, float y) { return x > y; });
}

DEV u32 max_x2(u32 a, u32 b) {
  return choose_x2(a, b, unpack_x2(a), unpack_x2(b), [](float x, float y) { return x > y; });
}

DEV u32 min_x2(u32 a, u32 b) {
  return choose_x2(a, b, unpack_x2(a), unpack_x2(b), [](float x, float y) { return x < y; });
}

DEV u32 fma_x2(u32 a, u32 b, u32 c) {
  const float2 x = unpack_x2(a);
  const float2 y = unpack_x2(b);
  const float2 z = unpack_x2(c);
  return round_x2(fmaf(x.x, y.x, z.x), fmaf(x.y, y.y, z.y));
}
