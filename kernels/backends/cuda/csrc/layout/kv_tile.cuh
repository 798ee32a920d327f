// A packed tile of BLOCK_N keys, and the fragments that go with it. config.py mirrors the sizes.
// The tile is what the tensor cores read, byte for byte, so a plain copy loads it:
//
//   K       BLOCK_N x HEAD_DIM INT8, a row per key
//   V       HEAD_DIM x BLOCK_N of PV's type, a row per channel
//   ones    only with ONES_IN_TILE: eight more rows of V, with 1 for a key and 0 for padding
//   header  a TileHeader and the tokens' shifts, in CORE_BYTES
//   bias    only for a kernel with HAS_MASK: a float per key, in log2 units
//
// K, V and the ones are stored as core matrices of 8 rows x 16 bytes. They lie in row-major order, but with
// GATHERED, V's and the ones' lie in column-major order: a unit of 16 keys is then one piece of K and one of V.
#pragma once
#include "ptx/convert.cuh"

// PV says how P times V is computed. The two that end in HALF accumulate each tile in fp16.
// P_MAX is the probability of a tile's best key, and V_MAX its largest value: see backends/arithmetic.py.
#define PV_IS_FP8 (PV == PV_FP8 || PV == PV_FP8_HALF)
#define PV_IS_FP16 (PV == PV_FP16 || PV == PV_FP16_HALF)
#define HALF_ACCUMULATOR (PV == PV_FP8_HALF || PV == PV_FP16_HALF)
static_assert(PV_IS_FP8 || PV_IS_FP16 || PV == PV_INT8, "PV must be one of the PV_ macros");
static_assert(!WGMMA || !PV_IS_FP16, "PV must be of 8 bits on wgmma");
static_assert(BLOCK_N == 64 || BLOCK_N == 128, "BLOCK_N must be 64 or 128");

// The tensor cores sum FP8's probabilities as eight more channels of V, so that their rounding cancels. The lanes sum
// the others before rounding: FP16 rounds too little to matter, and INT8's many zeros then still count, at V's mean.
#define ROW_SUM_BY_MMA PV_IS_FP8
// On wgmma those channels are part of the tile.
#define ONES_IN_TILE (WGMMA && ROW_SUM_BY_MMA)

constexpr int V_BYTES = PV_IS_FP16 ? 2 : 1;
constexpr int CORE_BYTES = 128;

constexpr int UNIT = 16;
constexpr int TILE_UNITS = BLOCK_N / UNIT;
constexpr int V_COLUMN_BYTES = (HEAD_DIM / 8 + ONES_IN_TILE) * CORE_BYTES;
constexpr int K_UNIT_BYTES = UNIT * HEAD_DIM;
constexpr int V_UNIT_BYTES = V_BYTES * V_COLUMN_BYTES;

constexpr int TILE_V_OFFSET = TILE_UNITS * K_UNIT_BYTES;
constexpr int TILE_HEADER_OFFSET = TILE_V_OFFSET + TILE_UNITS * V_UNIT_BYTES;
constexpr int TILE_BIAS_OFFSET = TILE_HEADER_OFFSET + CORE_BYTES;
constexpr int TILE_BYTES_WITHOUT_BIAS = TILE_BIAS_OFFSET;
constexpr int TILE_BYTES_WITH_BIAS = TILE_BIAS_OFFSET + 4 * BLOCK_N;

struct TileHeader {
  float k_scale;
  float v_scale_log2;
  float v_tile_inv_scale;  // 2^-v_scale_log2, which V was multiplied by to fill its type's range. Negated if uneven
  float has_bias;

  DEV bool is_uneven() const { return SCALES_TOKENS && v_tile_inv_scale < 0; }
};

// In an uneven tile each token's value is also multiplied by 2^shift, and its probability must be divided by that.
// Lane t of a quad finds four bits for each of its keys, in their order, in 16 bytes of its own.
constexpr int TILE_SHIFTS_OFFSET = TILE_HEADER_OFFSET + 64;
constexpr u32 PADDING_SHIFT = 15;
static_assert(MAX_TOKEN_SHIFT < PADDING_SHIFT, "MAX_TOKEN_SHIFT must leave four bits a code for padding");

DEV TileHeader load_header(u32 tile) {
  const float2 first = ld_shared_f32x2(tile + TILE_HEADER_OFFSET);
  const float2 second = ld_shared_f32x2(tile + TILE_HEADER_OFFSET + 8);
  return {first.x, first.y, second.x, second.y};
}

// The bytes from one core matrix of a GEMM's B operand to the next: along its rows (N), and along its columns (K).
struct KLayout {
  static constexpr int N_STRIDE = 8 * HEAD_DIM;
  static constexpr int K_STRIDE = CORE_BYTES;
};

struct VLayout {
  static constexpr int N_STRIDE = GATHERED ? CORE_BYTES : 8 * BLOCK_N * V_BYTES;
  static constexpr int K_STRIDE = GATHERED ? V_COLUMN_BYTES : CORE_BYTES;
};

// The channel in row g of V's n-th row of core matrices. In this order each lane of an attention kernel ends up with
// whole chunks of the output.
DEV int v_channel(int n, int g) { return 8 * (n / 8 * 8 + g / 2 + g % 2 * 4) + n % 8; }

// The i-th of the four keys of a unit that lane t of a quad holds, as scores leave the tensor cores.
DEV int quad_key(int t, int i) { return 2 * t + i % 2 + i / 2 * 8; }

// The registers cannot hold a wide head's output beside the whole of a tile's P V, so that is computed in parts.
// So it is on mma.sync, which needs registers to load V ahead.
static_assert(HEAD_DIM <= 128 || (BLOCK_N == 64 && !GATHERED), "BLOCK_N must be 64 for a HEAD_DIM of 256");
constexpr int PV_CHANNELS = WGMMA && HEAD_DIM >= 128 ? 128 : 64;
constexpr int PV_PARTS = HEAD_DIM / PV_CHANNELS;
constexpr int V_PART_BYTES = PV_CHANNELS / 8 * VLayout::N_STRIDE;

// A lane's fragments: its scores, its probabilities as A operands, and its share of one part of a tile's P V.
// With ROW_SUM_BY_MMA, the last part's last four accumulators hold P's row sums.
constexpr int LANE_SCORES = BLOCK_N / 2;
constexpr int LANE_ACC = PV_CHANNELS / 2 + ROW_SUM_BY_MMA * 4;
typedef u32 Scores[LANE_SCORES];
typedef u32 Probs[LANE_SCORES / 4 * V_BYTES];

#if HALF_ACCUMULATOR
typedef u32 TileAcc[LANE_ACC / 2];
DEV float acc_to_float(const TileAcc& acc, int i) {
  return i % 2 ? unpack_f16x2(acc[i / 2]).y : unpack_f16x2(acc[i / 2]).x;
}
#elif PV == PV_INT8
typedef u32 TileAcc[LANE_ACC];
// mma.sync starts its integer accumulators at MAGIC_BITS, which spares them a conversion that is slow on Ampere.
DEV float acc_to_float(const TileAcc& acc, int i) { return WGMMA ? (int)acc[i] : __uint_as_float(acc[i]) - MAGIC; }
#else
typedef float TileAcc[LANE_ACC];
DEV float acc_to_float(const TileAcc& acc, int i) { return acc[i]; }
#endif

// Rounds the probabilities or values of keys 2t, 2t + 1, 2t + 8 and 2t + 9 into one register, or for FP16 into two.
DEV void pack_pv_operand(u32 (&words)[V_BYTES], const float (&x)[4]) {
  if constexpr (PV_IS_FP16) {
    UNROLL
    for (int i = 0; i < 2; i++)
      words[i] = pack_f16x2(x + 2 * i);
  } else if constexpr (PV == PV_INT8) {
    words[0] = pack_int8x4(x);
  } else {
    words[0] = pack_e4m3x4(x);
  }
}

// Stores a lane's rounded values in the n-th row of core matrices of a unit's V.
DEV void store_v_operand(char* unit_v, int n, const u32 (&words)[V_BYTES]) {
  UNROLL
  for (int i = 0; i < V_BYTES; i++)
    ((u32*)(unit_v + i * VLayout::K_STRIDE + n * VLayout::N_STRIDE))[threadIdx.x % 32] = words[i];
}
