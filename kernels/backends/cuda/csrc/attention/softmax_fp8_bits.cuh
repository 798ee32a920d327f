// Hopper's FP8 probabilities. Its exp unit is as busy as its tensor cores, so this leaves it out: an e4m3 byte is close
// to 8 log2(x) + 56, which makes the bytes a linear function of the scores. P_MAX_BYTE is the byte of P_MAX.
#pragma once
#include "layout/kv_tile.cuh"

DEV u32 min_s16x2(u32 a, u32 b) {
  u32 y;
  asm("min.s16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
  return y;
}

DEV u32 add_s16x2(u32 a, u32 b) {
  u32 y;
  asm("add.s16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
  return y;
}

struct MinS16x2 {
  DEV u32 operator()(u32 a, u32 b) const { return min_s16x2(a, b); }
};

// max(0, P_MAX_BYTE - distance x slope) for two distances. Read as fp16, the integers below 2048 are evenly
// spaced, so this is integer arithmetic with a fractional slope, rounding and a clamp in one instruction.
DEV u32 prob_bytes(u32 distances, u16 negated_slope) {
  u32 bytes;
  asm("{.reg .b32 both; mov.b32 both, {%2, %2}; fma.rn.relu.f16x2 %0, %1, both, %3;}"
      : "=r"(bytes)
      : "r"(distances), "h"(negated_slope), "r"(P_MAX_BYTE * 0x10001u));
  return bytes;
}

// Returns the best score, in log2 units, of an even lane's first row or an odd lane's second.
DEV float compute_probs_from_bits(Probs& probs, const Scores& scores, const float (&scale_log2)[2], bool odd_lane) {
  // Without its lowest byte, which lies under INT8's own noise, a score fits 16 bits and two share an instruction.
  u32 pairs[2][LANE_SCORES / 4];
  u32 lowest[2];
  UNROLL
  for (int r = 0; r < 2; r++) {
    UNROLL
    for (int j = 0; j < LANE_SCORES / 4; j++)
      pairs[r][j] = __byte_perm(scores[4 * j + 2 * r], scores[4 * j + 2 * r + 1], 0x6521);
    lowest[r] = pairs[r][0];
    UNROLL
    for (int j = 1; j < LANE_SCORES / 4; j++)
      lowest[r] = min_s16x2(lowest[r], pairs[r][j]);
  }

  // Both rows' best scores, one in each half, and then each key's distance from its row's.
  const u32 lane_lowest =
      min_s16x2(__byte_perm(lowest[0], lowest[1], 0x5410), __byte_perm(lowest[0], lowest[1], 0x7632));
  const u32 best = add_s16x2(~warp_reduce<1, 4>(lane_lowest, MinS16x2()), 0x10001);
  UNROLL
  for (int r = 0; r < 2; r++) {
    UNROLL
    for (int j = 0; j < LANE_SCORES / 4; j++)
      pairs[r][j] = add_s16x2(pairs[r][j], __byte_perm(best, 0, r ? 0x3232 : 0x1010));
  }

  float slopes[2] = {fminf(8 * 256 * scale_log2[0], 128.f), fminf(8 * 256 * scale_log2[1], 128.f)};
  // At a gentle slope, distances past 2047 still have some probability: count them in eights.
  if (__any_sync(FULL_MASK, fminf(slopes[0], slopes[1]) < GENTLE_SLOPE)) {
    UNROLL
    for (int r = 0; r < 2; r++) {
      const bool gentle = slopes[r] < GENTLE_SLOPE;
      UNROLL
      for (int j = 0; j < LANE_SCORES / 4; j++)
        pairs[r][j] = gentle ? (pairs[r][j] + 0x40004) >> 3 & 0x1FFF1FFF : pairs[r][j];
      slopes[r] *= gentle ? 8 : 1;
    }
  }

  u16 negated_slopes[2];
  asm("{.reg .b32 both; cvt.rn.f16x2.f32 both, %3, %2; mov.b32 {%0, %1}, both;}"
      : "=h"(negated_slopes[0]), "=h"(negated_slopes[1])
      : "f"(-slopes[0]), "f"(-slopes[1]));
  UNROLL
  for (int r = 0; r < 2; r++) {
    UNROLL
    for (int u = 0; u < LANE_SCORES / 8; u++) {
      const u32 low = prob_bytes(pairs[r][2 * u], negated_slopes[r]);
      const u32 high = prob_bytes(pairs[r][2 * u + 1], negated_slopes[r]);
      probs[2 * u + r] = __byte_perm(low, high, 0x6420);
    }
  }
  return fmaf((int)(odd_lane ? best : best << 16) >> 16, 256, -128) * (odd_lane ? scale_log2[1] : scale_log2[0]);
}
