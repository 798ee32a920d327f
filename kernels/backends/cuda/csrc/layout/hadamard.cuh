// Rotates rows of Q or K by a Hadamard matrix before they are rounded to INT8. The rotation leaves every score as it
// was and spreads outlier channels over all the others.
#pragma once
#include "layout/fragment.cuh"

constexpr u32 NEGATE_BOTH = 0x80008000;

// The rotation is signs x Hadamard, not normalised. The sign of channel c is (-1)^(c0 c1 + c3 c4 + c2 c5) in c's bits;
// without it, an offset common to all channels would land in a single one.
// The tensor cores mix bits 0, 1, 3 and 4 of the channel, a step for each four channels of a lane. This is a lane's
// part of eight columns of that step's matrix.
DEV uint2 hadamard_operand(int step, int column_half) {
  constexpr u32 NEGATE_HIGH = 0x80000000;
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  const u32 entries = ONES_X2 ^ ((__popc(2 * t & g) + (t == 3)) % 2 ? NEGATE_BOTH : 0) ^ (g % 2 ? NEGATE_HIGH : 0);
  const u32 first = entries ^ (step % 4 == 3 ? NEGATE_BOTH : 0);
  return {first, first ^ NEGATE_HIGH ^ (column_half ? NEGATE_BOTH : 0)};
}

// Butterflies within a lane mix the channel's other bits.
template <int END>
DEV void butterflies(float (&x)[LANE_CHANNELS]) {
  UNROLL
  for (int bit = 4; bit < END; bit *= 2) {
    UNROLL
    for (int i = 0; i < LANE_CHANNELS; i++) {
      if (i & bit) continue;
      const float a = x[i];
      const float b = x[i | bit];
      x[i] = a + b;
      x[i | bit] = a - b;
    }
  }
}

// x = (rows - mean), rotated.
DEV void hadamard_rotate(float (&x)[2][LANE_CHANNELS], const RowFragment (&rows)[2],
                         const RowFragment* mean = nullptr) {
  UNROLL
  for (int i = 0; i < LANE_CHANNELS; i += 2) {
    const int chunk = i / 8;
    const int half = i / 4 % 2;
    const uint2 b = hadamard_operand(i / 4, i / 2 % 2);
    x[1][i + 1] = 0;
    x[1][i] = 0;
    x[0][i + 1] = 0;
    x[0][i] = 0;
    mma_m16n8k16(x[0] + i, x[1] + i, rows[0].chunk[chunk].pair + 2 * half, rows[1].chunk[chunk].pair + 2 * half, b.x,
                 b.y);
    if (mean) {
      const u32* pairs = mean->chunk[chunk].pair + 2 * half;
      mma_m16n8k16(x[0] + i, x[1] + i, pairs, pairs, b.x ^ NEGATE_BOTH, b.y ^ NEGATE_BOTH);
    }
  }
  UNROLL
  for (int r = 0; r < 2; r++)
    butterflies<LANE_CHANNELS>(x[r]);
}

// The largest magnitude that a warp's eight rows would have there: of rows 2t and 2t + 1, over this lane's channels.
// As B operands the rows need no moves, and the last butterfly is a sum of magnitudes.
DEV float2 largest_rotated(const RowFragment& row, const RowFragment& mean) {
  float x[LANE_CHANNELS] = {};
  UNROLL
  for (int step = 0; step < HEAD_DIM / 16; step++) {
    UNROLL
    for (int is_mean = 0; is_mean < 2; is_mean++) {
      const u32 signs = is_mean * NEGATE_BOTH;
      const uint2 halves[2] = {hadamard_operand(step, 0), hadamard_operand(step, 1)};
      const u32 a[2][2] = {{halves[0].x ^ signs, halves[0].y ^ signs}, {halves[1].x ^ signs, halves[1].y ^ signs}};
      const u32* b = (is_mean ? mean : row).chunk[step / 2].pair + step % 2 * 2;
      mma_m16n8k16(x + 4 * step, x + 4 * step + 2, a[0], a[1], b[0], b[1]);
    }
  }
  butterflies<LANE_CHANNELS / 2>(x);
  float largest[2] = {};
  UNROLL
  for (int i = 0; i < LANE_CHANNELS / 2; i++)
    largest[i % 2] = max_or_nan(largest[i % 2], fabsf(x[i]) + fabsf(x[i + LANE_CHANNELS / 2]));
  return {largest[0], largest[1]};
}

// The INT8 scale that fits a magnitude: never zero, and NaN unless that is finite.
DEV float int8_scale(float amax) { return fmaf(amax, 0.f, fmaxf(amax, 1e-30f) * (1.f / 127)); }

DEV float int8_scale(const float (&x)[LANE_CHANNELS]) {
  float amax = fabsf(x[0]);
  UNROLL
  for (int i = 1; i < LANE_CHANNELS; i++)
    amax = max_or_nan(amax, fabsf(x[i]));
  return int8_scale(amax);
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
