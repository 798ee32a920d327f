// Rotates rows of Q or K by a Hadamard matrix and rounds them to INT8. The rotation leaves every score as it
// was and spreads outlier channels over all the others.
#pragma once
#include "lane_row.cuh"
#include "rounding.cuh"

// x = (rows - centre) x signs x Hadamard, not normalised. The sign of channel c is (-1)^(c0 c1 + c3 c4 + c2 c5)
// in c's bits; without it, an offset common to all channels would land in a single one.
// The tensor cores mix bits 0, 1, 3 and 4 of the channel, and butterflies within a lane mix the rest.
DEV void rotate(float (&x)[2][LANE_CHANNELS], const LaneRow (&rows)[2], const LaneRow* centre = nullptr) {
  constexpr u32 ONES = BF16 ? 0x3F803F80 : 0x3C003C00, NEGATE_BOTH = 0x80008000, NEGATE_HIGH = 0x80000000;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const u32 entries = ONES ^ ((__popc(2 * t & g) + (t == 3)) % 2 ? NEGATE_BOTH : 0) ^ (g % 2 ? NEGATE_HIGH : 0);
  UNROLL for (int i = 0; i < LANE_CHANNELS; i += 2) {
    const int chunk = i / 8, half = i / 4 % 2, column_half = i / 2 % 2;
    const u32 b0 = entries ^ (half && chunk % 2 ? NEGATE_BOTH : 0);
    const u32 b1 = b0 ^ NEGATE_HIGH ^ (column_half ? NEGATE_BOTH : 0);
    x[0][i] = x[0][i + 1] = x[1][i] = x[1][i + 1] = 0;
    multiply_16(x[0] + i, x[1] + i, rows[0].chunk[chunk].pair + 2 * half, rows[1].chunk[chunk].pair + 2 * half, b0, b1);
    if (centre) {
      const u32* pairs = centre->chunk[chunk].pair + 2 * half;
      multiply_16(x[0] + i, x[1] + i, pairs, pairs, b0 ^ NEGATE_BOTH, b1 ^ NEGATE_BOTH);
    }
  }
  UNROLL for (int r = 0; r < 2; r++)
    UNROLL for (int bit = 4; bit < LANE_CHANNELS; bit *= 2)
      UNROLL for (int i = 0; i < LANE_CHANNELS; i++)
        if (!(i & bit)) {
          const float a = x[r][i], b = x[r][i | bit];
          x[r][i] = a + b, x[r][i | bit] = a - b;
        }
}

// The INT8 step that fits this lane's values: never zero, and NaN unless they are all finite.
DEV float int8_step(const float (&x)[LANE_CHANNELS]) {
  float largest = 1e-30f;
  UNROLL for (int i = 0; i < LANE_CHANNELS; i++) largest = max_or_nan(largest, fabsf(x[i]));
  return fmaf(largest, 0.f, largest * (1.f / 127));
}
