// Rotates rows of Q or K by a Hadamard matrix before they are rounded to INT8. The rotation leaves every score as it
// was and spreads outlier channels over all the others.
#pragma once
#include "layout/fragment.cuh"

// x = (rows - mean) x signs x Hadamard, not normalised. The sign of channel c is (-1)^(c0 c1 + c3 c4 + c2 c5)
// in c's bits; without it, an offset common to all channels would land in a single one.
DEV void hadamard_rotate(float (&x)[2][LANE_CHANNELS], const RowFragment (&rows)[2],
                         const RowFragment* mean = nullptr) {
  constexpr u32 NEGATE_BOTH = 0x80008000;
  constexpr u32 NEGATE_HIGH = 0x80000000;
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  const u32 entries = ONES_X2 ^ ((__popc(2 * t & g) + (t == 3)) % 2 ? NEGATE_BOTH : 0) ^ (g % 2 ? NEGATE_HIGH : 0);

  // The tensor cores mix bits 0, 1, 3 and 4 of the channel.
  UNROLL
  for (int i = 0; i < LANE_CHANNELS; i += 2) {
    const int chunk = i / 8;
    const int half = i / 4 % 2;
    const int column_half = i / 2 % 2;
    const u32 b0 = entries ^ (half && chunk % 2 ? NEGATE_BOTH : 0);
    const u32 b1 = b0 ^ NEGATE_HIGH ^ (column_half ? NEGATE_BOTH : 0);
    x[1][i + 1] = 0;
    x[1][i] = 0;
    x[0][i + 1] = 0;
    x[0][i] = 0;
    mma_m16n8k16(x[0] + i, x[1] + i, rows[0].chunk[chunk].pair + 2 * half, rows[1].chunk[chunk].pair + 2 * half, b0,
                 b1);
    if (mean) {
      const u32* pairs = mean->chunk[chunk].pair + 2 * half;
      mma_m16n8k16(x[0] + i, x[1] + i, pairs, pairs, b0 ^ NEGATE_BOTH, b1 ^ NEGATE_BOTH);
    }
  }

  // Butterflies within a lane mix the rest.
  UNROLL
  for (int r = 0; r < 2; r++) {
    UNROLL
    for (int bit = 4; bit < LANE_CHANNELS; bit *= 2) {
      UNROLL
      for (int i = 0; i < LANE_CHANNELS; i++) {
        if (!(i & bit)) {
          const float a = x[r][i];
          const float b = x[r][i | bit];
          x[r][i] = a + b;
          x[r][i | bit] = a - b;
        }
      }
    }
  }
}

// The INT8 scale that fits this lane's values: never zero, and NaN unless they are all finite.
DEV float int8_scale(const float (&x)[LANE_CHANNELS]) {
  float amax = 1e-30f;
  UNROLL
  for (int i = 0; i < LANE_CHANNELS; i++)
    amax = max_or_nan(amax, fabsf(x[i]));
  return fmaf(amax, 0.f, amax * (1.f / 127));
}

// Rotates a lane's two rows of Q and rounds them to INT8 A operands. Q is negated: the best key then has the lowest
// score, and any other key's distance from it is one addition.
// Returns each row's q_scale_log2. Times K's scale, that turns an integer score into log2 units.
// Rows whose own would be under `min_scale_log2` are rounded more coarsely.
DEV float2 quantise_q(u32 (&operands)[HEAD_DIM / 8], const RowFragment (&rows)[2], const float& softmax_scale,
                      float min_scale_log2 = 0) {
  // The two rotations together multiply a score by HEAD_DIM.
  const auto scale_log2 = [&] { return fabsf(softmax_scale) * (LOG2_E / HEAD_DIM); };
  float x[2][LANE_CHANNELS];
  float q_scale[2];
  bool is_raised[2];
  hadamard_rotate(x, rows);
  UNROLL
  for (int r = 0; r < 2; r++) {
    q_scale[r] = warp_reduce<1, 4>(int8_scale(x[r]), Max());
    is_raised[r] = min_scale_log2 && q_scale[r] * scale_log2() < min_scale_log2;
    float inv_scale = __fdividef(softmax_scale < 0 ? 1.f : -1.f, q_scale[r]);
    if (is_raised[r]) inv_scale = __fdividef(softmax_scale < 0 ? scale_log2() : -scale_log2(), min_scale_log2);
    UNROLL
    for (int i = 0; i < HEAD_DIM / 16; i++)
      operands[2 * i + r] = pack_int8x4(x[r] + 4 * i, inv_scale);
  }
  return {is_raised[0] ? min_scale_log2 : q_scale[0] * scale_log2(),
          is_raised[1] ? min_scale_log2 : q_scale[1] * scale_log2()};
}
