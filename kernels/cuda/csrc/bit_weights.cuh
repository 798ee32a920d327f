// Hopper's FP8 weights. Its exp unit is as busy as its tensor cores, so this leaves it out: an e4m3 byte is close
// to 8 log2(x) + 56, which makes the bytes a linear function of the scores.
#pragma once
#include "tile.cuh"

// The byte of TOP_WEIGHT. With this mantissa, the approximation errs as much for the best key as for the average one.
constexpr u32 TOP_BYTE = PV == FP8 ? 126 : 118;
constexpr float GENTLE_SLOPE = 128.f / 2048;

DEV u32 min_pairs(u32 a, u32 b) { u32 y; asm("min.s16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b)); return y; }
DEV u32 add_pairs(u32 a, u32 b) { u32 y; asm("add.s16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b)); return y; }
struct MinPairs { DEV u32 operator()(u32 a, u32 b) const { return min_pairs(a, b); } };

// max(0, TOP_BYTE - distance x slope) for two distances. Read as fp16, the integers below 2048 are evenly
// spaced, so this is integer arithmetic with a fractional slope, rounding and a clamp in one instruction.
DEV u32 weight_bytes(u32 distances, u16 negated_slope) {
  u32 bytes;
  asm("{.reg .b32 both; mov.b32 both, {%2, %2}; fma.rn.relu.f16x2 %0, %1, both, %3;}"
      : "=r"(bytes) : "r"(distances), "h"(negated_slope), "r"(TOP_BYTE * 0x10001));
  return bytes;
}

// Returns the best score, in octaves, of the lane's first row or, if `odd`, its second.
DEV float weigh_by_bits(Weights& weights, const Scores& scores, const float (&octaves)[2], bool odd) {
  // Without its lowest byte, which lies under INT8's own noise, a score fits 16 bits and two share an instruction.
  u32 pairs[2][SCORES / 4], lowest[2];
  UNROLL for (int r = 0; r < 2; r++) {
    UNROLL for (int j = 0; j < SCORES / 4; j++) pairs[r][j] = __byte_perm(scores[4 * j + 2 * r], scores[4 * j + 2 * r + 1], 0x6521);
    lowest[r] = pairs[r][0];
    UNROLL for (int j = 1; j < SCORES / 4; j++) lowest[r] = min_pairs(lowest[r], pairs[r][j]);
  }
  const u32 lane_lowest = min_pairs(__byte_perm(lowest[0], lowest[1], 0x5410), __byte_perm(lowest[0], lowest[1], 0x7632));
  const u32 best = add_pairs(~across_lanes<1, 4>(lane_lowest, MinPairs()), 0x10001);
  UNROLL for (int r = 0; r < 2; r++)
    UNROLL for (int j = 0; j < SCORES / 4; j++) pairs[r][j] = add_pairs(pairs[r][j], __byte_perm(best, 0, r ? 0x3232 : 0x1010));

  float slopes[2] = {fminf(8 * 256 * octaves[0], 128.f), fminf(8 * 256 * octaves[1], 128.f)};
  // At a gentle slope, distances past 2047 still carry weight: count them in eights.
  if (__any_sync(WHOLE_WARP, fminf(slopes[0], slopes[1]) < GENTLE_SLOPE))
    UNROLL for (int r = 0; r < 2; r++) {
      const bool gentle = slopes[r] < GENTLE_SLOPE;
      UNROLL for (int j = 0; j < SCORES / 4; j++) pairs[r][j] = gentle ? (pairs[r][j] + 0x40004) >> 3 & 0x1FFF1FFF : pairs[r][j];
      slopes[r] *= gentle ? 8 : 1;
    }
  u16 negated[2];
  asm("{.reg .b32 both; cvt.rn.f16x2.f32 both, %3, %2; mov.b32 {%0, %1}, both;}"
      : "=h"(negated[0]), "=h"(negated[1]) : "f"(-slopes[0]), "f"(-slopes[1]));
  UNROLL for (int r = 0; r < 2; r++)
    UNROLL for (int u = 0; u < SCORES / 8; u++)
      weights[2 * u + r] = __byte_perm(weight_bytes(pairs[r][2 * u], negated[r]), weight_bytes(pairs[r][2 * u + 1], negated[r]), 0x6420);
  return fmaf((int)(odd ? best : best << 16) >> 16, 256, -128) * (odd ? octaves[1] : octaves[0]);
}
