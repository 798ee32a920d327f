// Online softmax over one lane's share of 16 query rows: rows g and g + 8 for lane 4g + t, and of every eight
// keys or channels the columns 2t and 2t + 1. That is how every tensor core lays out its accumulators.
// Scores arrive negated (load_q.cuh). Probabilities are not normalised: a tile's best key gets P_MAX.
#pragma once
#include "attention/mask.cuh"
#if ONES_IN_TILE
#include "attention/softmax_fp8_bits.cuh"
#endif

// fp16's smallest step is 2^-24.
constexpr int F16_SUBNORMAL_BITS = 24;

// MAGIC + the score, as a float. mma.sync starts its accumulators there.
DEV float score_plus_magic(u32 score) { return __uint_as_float(score + WGMMA * MAGIC_BITS); }

// Both of these set p_log2 to the log2 of each probability, and tile_max to each row's best score in log2 units.
DEV void log2_probs(float (&p_log2)[LANE_SCORES], float (&tile_max)[2], const Scores& scores,
                    const float (&scale_log2)[2], float best_log2 = P_MAX_LOG2) {
  UNROLL
  for (int r = 0; r < 2; r++) {
    int lowest[2] = {(int)scores[2 * r], (int)scores[2 * r + 1]};
    UNROLL
    for (int j = 1; j < LANE_SCORES / 4; j++)
      lowest[j % 2] = min(min(lowest[j % 2], (int)scores[4 * j + 2 * r]), (int)scores[4 * j + 2 * r + 1]);
    const float best = score_plus_magic(warp_reduce<1, 4>(min(lowest[0], lowest[1]), Min()));
    tile_max[r] = (MAGIC - best) * scale_log2[r];
    // Past this slope INT8's noise is a factor of two, and the offset's own rounding could overflow a probability.
    const float slope = fminf(scale_log2[r], 0x1p-8f);
    const float offset = fmaf(best, slope, best_log2);
    UNROLL
    for (int i = 0; i < LANE_SCORES; i++) {
      if (i / 2 % 2 == r) p_log2[i] = fmaf(score_plus_magic(scores[i]), -slope, offset);
    }
  }
}

DEV void masked_log2_probs(float (&p_log2)[LANE_SCORES], float (&tile_max)[2], const Scores& scores,
                           const float (&scale_log2)[2], u32 tile, const TileMask& mask) {
  const int column = opaque(threadIdx.x) % 4 * 2;
  tile_max[1] = -HUGE_FLOAT;
  tile_max[0] = -HUGE_FLOAT;
  UNROLL
  for (int j = 0; j < LANE_SCORES / 4; j++) {
    float2 bias_log2[2];
    mask.load_bias(bias_log2, tile, column, j);
    UNROLL
    for (int i = 4 * j; i < 4 * j + 4; i++) {
      const int r = i / 2 % 2;
      const bool is_masked = mask.hides(column, 8 * j + i % 2, r);
      p_log2[i] =
          is_masked ? MINUS_INFINITY
                    : fmaf(MAGIC - score_plus_magic(scores[i]), scale_log2[r], i % 2 ? bias_log2[r].y : bias_log2[r].x);
      tile_max[r] = max_or_nan(tile_max[r], p_log2[i]);
    }
  }
  UNROLL
  for (int r = 0; r < 2; r++)
    tile_max[r] = warp_reduce<1, 4>(tile_max[r], Max());
  UNROLL
  for (int i = 0; i < LANE_SCORES; i++)
    p_log2[i] = (p_log2[i] - tile_max[i / 2 % 2]) + P_MAX_LOG2;
}

// For an uneven tile (layout/kv_tile.cuh): divides each probability by 2^shift, and refers them to the best again.
// The products then no longer give the row sums, so this sets `sums` to the lane's part of the undivided ones.
DEV void shift_log2_probs(float (&p_log2)[LANE_SCORES], float (&tile_max)[2], float (&sums)[2], u32 tile) {
  float best[2] = {-HUGE_FLOAT, -HUGE_FLOAT};
  u32 address = tile + TILE_SHIFTS_OFFSET + opaque(threadIdx.x) % 4 * 16;
  UNROLL
  for (int first = 0; first < LANE_SCORES; first += 16) {
    const u32 shifts = ld_shared_b32(address + first / 4);
    UNROLL
    for (int i = first; i < first + 16; i++) {
      const int r = i / 2 % 2;
      const u32 shift = shifts >> (i % 16 / 4 * 2 + i % 2) * 4 & 15;
      // Only with the tile's ones does padding come here unmasked.
      if (ONES_IN_TILE && shift == PADDING_SHIFT) p_log2[i] = MINUS_INFINITY;
      sums[r] += exp2_fast(p_log2[i]);
      p_log2[i] -= __uint_as_float(MAGIC_BITS + shift) - MAGIC;
      best[r] = fmaxf(best[r], p_log2[i]);
    }
    // Sums are never negative. But the next keys must wait for these, or ptxas starts them all at once, and spills.
    address += (__float_as_uint(sums[0]) & __float_as_uint(sums[1])) >> 31 << 2;
  }
  float lift[2];
  UNROLL
  for (int r = 0; r < 2; r++) {
    // A row that sees no key here has no best.
    lift[r] = fminf(P_MAX_LOG2 - warp_reduce<1, 4>(best[r], Max()), PADDING_SHIFT);
    tile_max[r] -= lift[r];
    sums[r] *= exp2_fast(lift[r]);
  }
  UNROLL
  for (int i = 0; i < LANE_SCORES; i++)
    p_log2[i] += lift[i / 2 % 2];
}

struct Softmax {
  float acc_o[HEAD_DIM / 2] = {};
  // acc_o and row_sum are in units of 2^row_ref_log2. That is no running maximum: it follows the latest tile. Each
  // tile's probabilities refer to its own best key, so a long flat tail behind one strong key keeps its precision.
  // Registers are scarce: even lanes keep these two for their first row, odd lanes for their second.
  float row_sum = 0;
  float row_ref_log2 = -HUGE_FLOAT;
  float v_tile_inv_scale;  // 0 for an uneven tile, whose sums are taken apart
  float rescale[2];
  bool odd_lane;

  DEV Softmax(bool odd_lane) : odd_lane(odd_lane) {}

  // `make_mask` is only called for a tile that needs a mask or has a bias.
  template <typename MakeMask>
  DEV void compute_probs(Probs& probs, const Scores& scores, float2 q_scale_log2, u32 tile, TileHeader header,
                         bool masked, MakeMask make_mask) {
    const float scale_log2[2] = {q_scale_log2.x * header.k_scale, q_scale_log2.y * header.k_scale};
    masked = HAS_MASK && (masked || header.has_bias);
    float p_log2[LANE_SCORES];
    float tile_max[2];
    // The usual tile has a branch to itself, in which ptxas can spread the exponentials among the other instructions.
    if (!masked && !header.is_uneven()) {
#if ONES_IN_TILE
      ScorePairs pairs;
      pack_scores(pairs, scores);
      update_row_ref(compute_probs_from_bits<true>(probs, pairs, scale_log2, odd_lane), header);
#else
      // Turing has no instruction that rounds two floats at once.
      constexpr bool SUBNORMAL = PV == PV_INT8 && !TURING;
      log2_probs(p_log2, tile_max, scores, scale_log2, P_MAX_LOG2 - SUBNORMAL * F16_SUBNORMAL_BITS);
      round_probs<SUBNORMAL>(probs, p_log2, tile_max, header);
#endif
      return;
    }
    if (masked || (HAS_MASK && !QUERY_MASK)) {
      masked_log2_probs(p_log2, tile_max, scores, scale_log2, tile, make_mask());
    } else {
      log2_probs(p_log2, tile_max, scores, scale_log2);
    }
    if (header.is_uneven()) start_uneven_tile(p_log2, tile_max, tile, header);
    round_probs<false>(probs, p_log2, tile_max, header);
  }

  // With SUBNORMAL, the probabilities count fp16's smallest step. Rounded to fp16, two at a time, they are integers.
  template <bool SUBNORMAL>
  DEV void round_probs(Probs& probs, const float (&p_log2)[LANE_SCORES], const float (&tile_max)[2],
                       const TileHeader& header) {
    update_row_ref(odd_lane ? tile_max[1] : tile_max[0], header);
    float sums[2] = {};
    UNROLL
    for (int u = 0; u < LANE_SCORES / 8; u++) {
      UNROLL
      for (int r = 0; r < 2; r++) {
        float p[4];
        UNROLL
        for (int i = 0; i < 4; i++)
          p[i] = exp2_fast(p_log2[8 * u + 2 * r + i % 2 + i / 2 * 4]);
        sums[r] += (p[0] + p[1]) + (p[2] + p[3]);
        u32 words[V_BYTES];
        if constexpr (SUBNORMAL) {
          words[0] = __byte_perm(pack_f16x2(p), pack_f16x2(p + 2), 0x6420);
        } else {
          pack_pv_operand(words, p);
        }
        UNROLL
        for (int i = 0; i < V_BYTES; i++)
          probs[2 * (V_BYTES * u + i) + r] = words[i];
      }
    }
    constexpr float FACTOR = 1 << SUBNORMAL * F16_SUBNORMAL_BITS;
    if (!ROW_SUM_BY_MMA) row_sum += own_row_part(sums) * FACTOR * v_tile_inv_scale;
  }

  // Adds the tile's row sums, and leaves a header with which the usual steps add no more. All of it lies off the path
  // of the other tiles, even at the price of rescaling the output twice.
  DEV void start_uneven_tile(float (&p_log2)[LANE_SCORES], float (&tile_max)[2], u32 tile, TileHeader& header) {
    float sums[2] = {};
    shift_log2_probs(p_log2, tile_max, sums, tile);
    float sum = own_row_part(sums);
    if (ROW_SUM_BY_MMA) sum += __shfl_xor_sync(FULL_MASK, sum, 2);
    update_row_ref(odd_lane ? tile_max[1] : tile_max[0], header);
    row_sum = fmaf(sum, -header.v_tile_inv_scale, row_sum);
    header.v_tile_inv_scale = 0;
    UNROLL
    for (int i = 0; i < HEAD_DIM / 2; i++)
      acc_o[i] *= rescale[i / 2 % 2];
  }

  // From a lane's sums for both rows: this lane's and its neighbour's, for the row that it keeps.
  DEV float own_row_part(const float (&sums)[2]) const {
    const float own = odd_lane ? sums[1] : sums[0];
    return own + __shfl_xor_sync(FULL_MASK, odd_lane ? sums[0] : sums[1], 1);
  }

  // A tile very far under the row's sum is lifted to where it is still negligible, so that nothing overflows.
  DEV void update_row_ref(float tile_max, const TileHeader& header) {
    const float next = max_or_nan(tile_max + header.v_scale_log2, row_ref_log2 + (log2_fast(whole_row_sum()) - 90));
    const float factor = exp2_fast(row_ref_log2 - next);
    row_ref_log2 = next;
    row_sum *= factor;
    v_tile_inv_scale = header.v_tile_inv_scale;
    UNROLL
    for (int r = 0; r < 2; r++)
      rescale[r] = broadcast_row(factor, r);
  }

  // The tensor cores' own accumulators are too short for long sequences, so tiles are added up here, in fp32.
  DEV void rescale_and_accumulate(const TileAcc& acc, int part = 0) {
    UNROLL
    for (int i = 0; i < PV_CHANNELS / 2; i++) {
      float& out = acc_o[part * PV_CHANNELS / 2 + i];
      out = fmaf(out, rescale[i / 2 % 2], acc_to_float(acc, i));
    }
    if (ROW_SUM_BY_MMA && part == PV_PARTS - 1) {
      const float tile_sum = odd_lane ? acc_to_float(acc, LANE_ACC - 2) : acc_to_float(acc, LANE_ACC - 4);
      row_sum = fmaf(tile_sum, v_tile_inv_scale, row_sum);
    }
  }

  // Where the lanes do the summing, two of them each hold half of a row's keys.
  DEV float whole_row_sum() const {
    return ROW_SUM_BY_MMA ? row_sum : row_sum + __shfl_xor_sync(FULL_MASK, row_sum, 2);
  }

  // Where acc_o has element j of the lane's i-th chunk of row r, which is chunk 4i + t of the output (v_channel).
  DEV static constexpr int acc_index(int r, int i, int j) { return 4 * (i / 2 * 8 + j) + 2 * r + i % 2; }

  // x of row r, from the lane that keeps that row.
  DEV static float broadcast_row(float x, int r) { return __shfl_sync(FULL_MASK, x, r, 2); }
};
