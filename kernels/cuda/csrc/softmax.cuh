// Online softmax over one lane's share of 16 query rows: rows g and g + 8 for lane 4g + t, and of every eight
// keys or channels the columns 2t and 2t + 1. That is how every tensor core lays out its results.
// Scores arrive negated (quantise_queries in work.cuh).
#pragma once
#include "tile.cuh"
#if COUNTED
#include "bit_weights.cuh"
#endif

// What, beyond the tile's own bias, hides keys from this lane's rows.
struct Hidden {
  u32 bits[TILE_KEYS / 32];
  int from[2];  // under a causal mask, each row's first hidden key
};

// MAGIC + the score. mma.sync starts its sums there.
DEV float with_magic(u32 score) { return __uint_as_float(score + WGMMA * MAGIC_BITS); }

// Both of these set x to the log2 of each weight, and `best` to each row's best score in octaves.
DEV void plain_exponents(float (&x)[SCORES], float (&best)[2], const Scores& scores, const float (&octaves)[2]) {
  UNROLL for (int r = 0; r < 2; r++) {
    int lowest[2] = {(int)scores[2 * r], (int)scores[2 * r + 1]};
    UNROLL for (int j = 1; j < SCORES / 4; j++) lowest[j % 2] = min(min(lowest[j % 2], (int)scores[4 * j + 2 * r]), (int)scores[4 * j + 2 * r + 1]);
    const float first = with_magic(across_lanes<1, 4>(min(lowest[0], lowest[1]), Min()));
    best[r] = (MAGIC - first) * octaves[r];
    // Past this slope INT8's noise is a whole octave, and the offset's own rounding could overflow a weight.
    const float slope = fminf(octaves[r], 0x1p-8f), offset = fmaf(first, slope, TOP_OCTAVES);
    UNROLL for (int i = 0; i < SCORES; i++)
      if (i / 2 % 2 == r) x[i] = fmaf(with_magic(scores[i]), -slope, offset);
  }
}

DEV void masked_exponents(float (&x)[SCORES], float (&best)[2], const Scores& scores, const float (&octaves)[2],
                          u32 tile, const Hidden& hidden) {
  const int column = afresh(threadIdx.x) % 4 * 2;
  const int from[2] = {hidden.from[0] - column, hidden.from[1] - column};
  best[0] = best[1] = -HUGE_FLOAT;
  UNROLL for (int j = 0; j < SCORES / 4; j++) {
    const float2 bias = load_shared_pair(tile + TILE_BIAS + 4 * (8 * j + column));
    const u32 bits = hidden.bits[j / 4] >> column;
    UNROLL for (int i = 4 * j; i < 4 * j + 4; i++) {
      const int r = i / 2 % 2, key = 8 * j + i % 2;
      const bool is_hidden = (bits & 1u << key % 32) || key >= from[r];
      x[i] = is_hidden ? MINUS_INFINITY : fmaf(MAGIC - with_magic(scores[i]), octaves[r], i % 2 ? bias.y : bias.x);
      best[r] = max_or_nan(best[r], x[i]);
    }
  }
  UNROLL for (int r = 0; r < 2; r++) best[r] = across_lanes<1, 4>(best[r], Max());
  UNROLL for (int i = 0; i < SCORES; i++) x[i] = (x[i] - best[i / 2 % 2]) + TOP_OCTAVES;
}

struct Softmax {
  float output[HEAD_DIM / 2] = {};
  // Output and total are in units of 2^level, which follows the latest tile. Each tile's weights refer to its own
  // best key, so a long flat tail behind one strong key keeps its precision.
  // Registers are scarce: even lanes keep these for their first row, odd lanes for their second.
  float total = 0, level = -HUGE_FLOAT, v_boost;
  float rescale[2];
  bool odd;

  DEV Softmax(bool odd) : odd(odd) {}

  // `find_hidden` is only called for a tile that is masked or has a bias.
  template <typename FindHidden>
  DEV void weigh(Weights& weights, const Scores& scores, float2 q_octaves, u32 tile, const Header& header,
                 bool masked, FindHidden find_hidden) {
    const float octaves[2] = {q_octaves.x * header.k_step, q_octaves.y * header.k_step};
    masked = GENERAL && (masked || header.has_bias);
#if COUNTED
    if (!masked) return move_level(weigh_by_bits(weights, scores, octaves, odd), header);
#endif
    float x[SCORES], best[2], sums[2] = {};
    if (masked) masked_exponents(x, best, scores, octaves, tile, find_hidden());
    else plain_exponents(x, best, scores, octaves);
    move_level(odd ? best[1] : best[0], header);
    UNROLL for (int u = 0; u < SCORES / 8; u++)
      UNROLL for (int r = 0; r < 2; r++) {
        float four[4];
        UNROLL for (int i = 0; i < 4; i++) four[i] = exp2_fast(x[8 * u + 2 * r + i % 2 + i / 2 * 4]);
        sums[r] += (four[0] + four[1]) + (four[2] + four[3]);
        u32 words[VALUE_BYTES];
        round_for_pv(words, four);
        UNROLL for (int i = 0; i < VALUE_BYTES; i++) weights[2 * (VALUE_BYTES * u + i) + r] = words[i];
      }
    if (!SUM_IN_PRODUCT) total += ((odd ? sums[1] : sums[0]) + __shfl_xor_sync(WHOLE_WARP, odd ? sums[0] : sums[1], 1)) * header.v_boost;
  }

  // A tile very far under the total is lifted to where it is still nothing, so that nothing overflows.
  DEV void move_level(float tile_best, const Header& header) {
    const float next = max_or_nan(tile_best + header.v_octaves, level + (log2_fast(row_total()) - 90));
    const float factor = exp2_fast(level - next);
    level = next, total *= factor, v_boost = header.v_boost;
    UNROLL for (int r = 0; r < 2; r++) rescale[r] = of_row(factor, r);
  }

  // The tensor cores' own accumulators are too short for long sequences, so tiles are added up here.
  DEV void add(const TileSums& sums) {
    UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) output[i] = fmaf(output[i], rescale[i / 2 % 2], tile_sum(sums, i));
    if (SUM_IN_PRODUCT) total = fmaf(odd ? tile_sum(sums, SUMS - 2) : tile_sum(sums, SUMS - 4), v_boost, total);
  }

  // Summed by the lanes, two of them each hold half of a row's keys.
  DEV float row_total() const { return SUM_IN_PRODUCT ? total : total + __shfl_xor_sync(WHOLE_WARP, total, 2); }
  DEV static float of_row(float x, int r) { return __shfl_sync(WHOLE_WARP, x, r, 2); }
};
