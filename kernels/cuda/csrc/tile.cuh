// A packed tile of TILE_KEYS keys (128 or 64), and the arithmetic that goes with it. job.py mirrors the sizes.
// The tile is what the tensor cores read, byte for byte, so a plain copy loads it.
#pragma once
#include "rounding.cuh"

// The values of PV: how weights times values is computed. FP8_HALF accumulates each tile in fp16.
#define FP8 0
#define FP8_HALF 1
#define INT8 2
#define FP16 3

// The tensor cores sum the rounded weights as eight more channels of V, so that their rounding cancels. INT8's are
// summed before rounding instead, so that the many that round to zero still count, at V's centre.
#define SUM_IN_PRODUCT (PV != INT8)
// On wgmma those channels are part of the tile.
#define COUNTED (WGMMA && SUM_IN_PRODUCT)

constexpr int VALUE_BYTES = PV == FP16 ? 2 : 1;

// K and V are stored as cores of 8 rows x 16 bytes, in row-major order of cores.
constexpr int CORE_BYTES = 128;
constexpr int TILE_V = TILE_KEYS * HEAD_DIM;  // K comes first, with a row per key; V has a row per channel
constexpr int TILE_COUNTS = TILE_V + HEAD_DIM * TILE_KEYS * VALUE_BYTES;  // 1 for a key, 0 for padding
constexpr int TILE_HEADER = TILE_COUNTS + COUNTED * 8 * TILE_KEYS;
constexpr int TILE_BIAS = TILE_HEADER + CORE_BYTES;  // only for a GENERAL kernel: a float per key, in octaves
constexpr int GENERAL_TILE_BYTES = TILE_BIAS + 4 * TILE_KEYS;

struct Header {
  float k_step;
  float v_octaves, v_boost;  // V was multiplied by v_boost = 2^-v_octaves to fill its type's range
  float has_bias;
};

// The weight of a tile's best key, and its largest value. In fp16, 224 x 2.25 x 128 keys just fits.
// 254 leaves room for the error of a rounded exponent.
constexpr float TOP_WEIGHT = PV == FP8 ? 448 : PV == FP8_HALF ? 224 : PV == INT8 ? 254 : 1024;
constexpr float TOP_OCTAVES = PV == FP8 ? 8.80735492f : PV == FP8_HALF ? 7.80735492f : PV == INT8 ? 7.98868469f : 10;
constexpr float TOP_VALUE = PV == FP8 ? 448 : PV == FP8_HALF ? 2.25f : PV == INT8 ? 127 : 1024;

// A lane's scores, its weights as operands, and its share of their product with V (and, last, of their own sum).
constexpr int SCORES = TILE_KEYS / 2;
typedef u32 Scores[SCORES];
typedef u32 Weights[SCORES / 4 * VALUE_BYTES];
constexpr int SUMS = HEAD_DIM / 2 + SUM_IN_PRODUCT * 4;
#if PV == FP8_HALF
typedef u32 TileSums[SUMS / 2];
DEV float tile_sum(const TileSums& sums, int i) { return i % 2 ? widen_halves(sums[i / 2]).y : widen_halves(sums[i / 2]).x; }
#elif PV == INT8
typedef u32 TileSums[SUMS];
// mma.sync starts its integer sums at MAGIC_BITS, which spares them a conversion that is slow on Ampere.
DEV float tile_sum(const TileSums& sums, int i) { return WGMMA ? (int)sums[i] : __uint_as_float(sums[i]) - MAGIC; }
#else
typedef float TileSums[SUMS];
DEV float tile_sum(const TileSums& sums, int i) { return sums[i]; }
#endif

// Rounds the weights or values of keys 2t, 2t + 1, 2t + 8 and 2t + 9 into one operand, or for FP16 into two.
DEV void round_for_pv(u32 (&words)[VALUE_BYTES], const float (&x)[4]) {
  if constexpr (PV == FP16) UNROLL for (int i = 0; i < 2; i++) words[i] = round_to_halves(x + 2 * i);
  else if constexpr (PV == INT8) words[0] = round_to_int8(x);
  else words[0] = round_to_fp8(x);
}
