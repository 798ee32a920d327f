// Online softmax over one lane's share of 16 query rows: rows g and g + 8 for lane 4g + t, and of every eight
// keys or channels the columns 2t and 2t + 1. That is how every tensor core lays out its results.
#pragma once
#include "job.cuh"
#include "rotate.cuh"

// A tile's weights times its values and, in the last eight columns, its counts.
#if HALF_ACCUMULATOR
typedef u32 TileSums[(HEAD_DIM + 8) / 4];
DEV float tile_sum(const TileSums& sums, int i) { return i % 2 ? widen_halves(sums[i / 2]).y : widen_halves(sums[i / 2]).x; }
#else
typedef float TileSums[(HEAD_DIM + 8) / 2];
DEV float tile_sum(const TileSums& sums, int i) { return sums[i]; }
#endif

DEV u32 min_pairs(u32 a, u32 b) { u32 y; asm("min.s16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b)); return y; }
DEV u32 add_pairs(u32 a, u32 b) { u32 y; asm("add.s16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b)); return y; }
struct MinPairs { DEV u32 operator()(u32 a, u32 b) const { return min_pairs(a, b); } };

constexpr float GENTLE_SLOPE = 128.f / 2048;

// max(0, TOP_WEIGHT_BYTE - distance x slope) for two distances. Read as fp16, the integers below 2048 are evenly
// spaced, so this is integer arithmetic with a fractional slope, rounding and a clamp in one instruction.
DEV u32 weight_bytes(u32 distances, u16 negated_slope) {
  u32 bytes;
  asm("{.reg .b32 both; mov.b32 both, {%2, %2}; fma.rn.relu.f16x2 %0, %1, both, %3;}"
      : "=r"(bytes) : "r"(distances), "h"(negated_slope), "r"(TOP_WEIGHT_BYTE * 0x10001));
  return bytes;
}

// Rounds two rows of Q to INT8 operands, negated: the best key then has the lowest score, and every other key's
// distance from it is one addition. Returns each row's octaves per 256 units of score, but for K's scale.
DEV float2 quantise_queries(u32 (&operands)[HEAD_DIM / 8], const LaneRow (&rows)[2], float scale) {
  float x[2][LANE_CHANNELS], step[2];
  rotate(x, rows);
  UNROLL for (int r = 0; r < 2; r++) {
    step[r] = across_lanes<1, 4>(int8_step(x[r]), Max());
    const float inverse = __fdividef(scale < 0 ? 1.f : -1.f, step[r]);
    UNROLL for (int i = 0; i < HEAD_DIM / 16; i++) operands[2 * i + r] = round_to_int8(x[r] + 4 * i, inverse);
  }
  const float octaves = fabsf(scale) * (256 * LOG2_E / HEAD_DIM);
  return {step[0] * octaves, step[1] * octaves};
}

struct Softmax {
  float output[HEAD_DIM / 2] = {}, rescale[2];
  // Output and total are in units of 2^level, the latest tile's best score. Each tile's weights refer to its own
  // best key, so a long flat tail behind one strong key keeps its precision.
  // Registers are scarce: even lanes keep these two for their first row, odd lanes for their second.
  float total = 0, level = -HUGE_FLOAT;

  // Turns negated scores into FP8 weights. An e4m3 byte is close to 8 log2(x) + 56, so the bytes are a linear
  // function of the scores and the exp unit is left out. Each token of the tile stands for 2^extra_octaves keys.
  DEV void weigh(u32 (&weights)[16], const u32 (&scores)[64], float2 q_octaves, float k_scale, float extra_octaves, bool odd) {
    // Without its lowest byte, which lies under INT8's own noise, a score fits 16 bits and two share an instruction.
    u32 pairs[2][16], lowest[2];
    UNROLL for (int r = 0; r < 2; r++) {
      UNROLL for (int j = 0; j < 16; j++) pairs[r][j] = __byte_perm(scores[4 * j + 2 * r], scores[4 * j + 2 * r + 1], 0x6521);
      lowest[r] = pairs[r][0];
      UNROLL for (int j = 1; j < 16; j++) lowest[r] = min_pairs(lowest[r], pairs[r][j]);
    }
    const u32 lane_lowest = min_pairs(__byte_perm(lowest[0], lowest[1], 0x5410), __byte_perm(lowest[0], lowest[1], 0x7632));
    const u32 best = add_pairs(~across_lanes<1, 4>(lane_lowest, MinPairs()), 0x10001);
    UNROLL for (int r = 0; r < 2; r++)
      UNROLL for (int j = 0; j < 16; j++) pairs[r][j] = add_pairs(pairs[r][j], __byte_perm(best, 0, r ? 0x3232 : 0x1010));

    const float octaves[2] = {q_octaves.x * k_scale, q_octaves.y * k_scale};
    float slopes[2] = {fminf(8 * octaves[0], 128.f), fminf(8 * octaves[1], 128.f)};
    // At a gentle slope, distances past 2047 still carry weight: count them in eights.
    if (__any_sync(WHOLE_WARP, fminf(slopes[0], slopes[1]) < GENTLE_SLOPE))
      UNROLL for (int r = 0; r < 2; r++) {
        const bool gentle = slopes[r] < GENTLE_SLOPE;
        UNROLL for (int j = 0; j < 16; j++) pairs[r][j] = gentle ? (pairs[r][j] + 0x40004) >> 3 & 0x1FFF1FFF : pairs[r][j];
        slopes[r] *= gentle ? 8 : 1;
      }
    u16 negated[2];
    asm("{.reg .b32 both; cvt.rn.f16x2.f32 both, %3, %2; mov.b32 {%0, %1}, both;}"
        : "=h"(negated[0]), "=h"(negated[1]) : "f"(-slopes[0]), "f"(-slopes[1]));
    move_level(fmaf(((int)(odd ? best : best << 16) >> 16) - 0.5f, odd ? octaves[1] : octaves[0], extra_octaves));
    UNROLL for (int r = 0; r < 2; r++)
      UNROLL for (int u = 0; u < 8; u++)
        weights[2 * u + r] = __byte_perm(weight_bytes(pairs[r][2 * u], negated[r]), weight_bytes(pairs[r][2 * u + 1], negated[r]), 0x6420);
  }

  // A tile more than 50 octaves under the total counts as 50 under: still nothing, and nothing overflows.
  DEV void move_level(float tile_best) {
    const float next = max_or_nan(tile_best, level + (log2_fast(total) - 58));
    const float factor = exp2_fast(level - next);
    level = next;
    UNROLL for (int r = 0; r < 2; r++) rescale[r] = __shfl_sync(WHOLE_WARP, factor, r, 2);
  }

  // The tensor cores' own FP8 accumulator is too short for long sequences, so tiles are added up here.
  DEV void add(const TileSums& sums, bool odd) {
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) output[i] = fmaf(output[i], rescale[i / 2 % 2], tile_sum(sums, i));
    total = odd ? fmaf(total, rescale[1], tile_sum(sums, HEAD_DIM / 2 + 2)) : fmaf(total, rescale[0], tile_sum(sums, HEAD_DIM / 2));
  }

  // Undoes V's quantisation and writes the rows that exist. pack_values chose this order of channels.
  DEV void store(char* const (&rows)[2], const Channels& channels) const {
    float inverse[2];
    UNROLL for (int r = 0; r < 2; r++) inverse[r] = __shfl_sync(WHOLE_WARP, __fdividef(1.f, total), r, 2);
    UNROLL for (int i = 0; i < LANE_CHUNKS; i++) {
      const int chunk = 4 * i + threadIdx.x % 4;
      float scale[8], offset[8];
      UNROLL for (int half = 0; half < 2; half++) {
        *(float4*)(scale + 4 * half) = __ldg((const float4*)channels.v_scale + 2 * chunk + half);
        *(float4*)(offset + 4 * half) = __ldg((const float4*)channels.v_offset + 2 * chunk + half);
      }
      UNROLL for (int r = 0; r < 2; r++) {
        float x[8];
        UNROLL for (int j = 0; j < 8; j++) x[j] = fmaf(output[4 * (i / 2 * 8 + j) + 2 * r + i % 2] * inverse[r], scale[j], offset[j]);
        if (rows[r]) ((uint4*)rows[r])[chunk] = {narrow(x[0], x[1]), narrow(x[2], x[3]), narrow(x[4], x[5]), narrow(x[6], x[7])};
      }
    }
  }
};

// In a tile of summaries, zeroes the weights of the key tiles that were attended exactly. `kept` has their 128 bits.
DEV void silence_kept(u32 (&weights)[16], const u32* kept) {
  UNROLL for (int u = 0; u < 8; u++) {
    const u32 bits = __ldg(kept + u / 2) >> (u % 2 * 16 + threadIdx.x % 4 * 2);
    const u32 flags = (bits & 1) | (bits & 2) << 7 | (bits & 0x100) << 8 | (bits & 0x200) << 15;
    UNROLL for (int r = 0; r < 2; r++) weights[2 * u + r] &= ~(flags * 0xFF);
  }
}
