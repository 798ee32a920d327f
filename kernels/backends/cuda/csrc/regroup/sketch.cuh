// Describes each token by its scores against a sample of the other operand's tokens, rounded to bytes.
// A CTA takes SKETCH_TOKENS tokens of one head.
#pragma once
#include "layout/fragment.cuh"
#include "regroup/params.cuh"

static_assert(SKETCH_THREADS == 4 * PROBES, "SKETCH_THREADS must give each probe four threads");
constexpr int SKETCH_WARPS = SKETCH_THREADS / 32;
// One standard deviation of the scores, in a sketch's integers.
constexpr float SKETCH_STDDEV = 28;

// A masked key reads as zeros, so that what it holds changes nothing.
DEV RowFragment load_visible(const RegroupParams& params, const RegroupOperand& operand, int batch, int head,
                             int token) {
  return load_row_fragment(operand.x.row(batch, head, token),
                           operand.bias_of(batch, head, token) == MINUS_INFINITY ? 0 : params.row_chunks);
}

template <int USED_PROBES>
DEV void sketch(const RegroupParams& params) {
  constexpr int LANE_USED = USED_PROBES / 4;
  __shared__ Chunk probes[USED_PROBES / 8][LANE_CHUNKS][32];
  __shared__ float warp_sums[SKETCH_WARPS][USED_PROBES];
  __shared__ float warp_squares[SKETCH_WARPS];
  const BlockIndex at(params, false);
  const RegroupOperand& own = params.operands[at.operand];
  const RegroupOperand& other = params.operands[1 - at.operand];
  const int first = at.index * SKETCH_TOKENS;
  const int end = min(first + SKETCH_TOKENS, own.tokens);
  if (first >= end) return;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int g = lane / 4;
  const int t = lane % 4;

  // Both orders start as the identity, which pinned tokens keep.
  for (int token = first + threadIdx.x; token < end && (at.operand == KEYS || !params.shared_order);
       token += SKETCH_THREADS) {
    own.orders[at.order_size + at.first_token + token] = token;
    own.orders[at.first_token + token] = token;
  }

  // Load the probes. Keys are probed by every query head that shares them.
  const int probe = threadIdx.x / 4;
  const int group_size = params.operands[QUERIES].heads / params.operands[KEYS].heads;
  const int probe_head = at.operand == KEYS ? at.head * group_size + probe % group_size : at.head / group_size;
  const int probe_token = other.free_token(sample_index(probe, other.free_tokens));
  const RowFragment loaded = load_visible(params, other, at.batch, probe_head, probe_token);
  UNROLL
  for (int i = 0; i < LANE_CHUNKS && probe < USED_PROBES; i++)
    probes[warp][i][lane] = loaded.chunk[i];
  __syncthreads();

  float x[2][LANE_USED];
  float row_mean[2];
  const auto compute_scores = [&](int upper_token, int lower_token) {
    const RowFragment rows[2] = {load_visible(params, own, at.batch, at.head, upper_token),
                                 load_visible(params, own, at.batch, at.head, lower_token)};
    UNROLL
    for (int n = 0; n < USED_PROBES / 8; n++) {
      RowFragment eight_probes;
      UNROLL
      for (int i = 0; i < LANE_CHUNKS; i++)
        eight_probes.chunk[i] = probes[n][i][opaque(lane)];
      x[1][2 * n + 1] = 0;
      x[1][2 * n] = 0;
      x[0][2 * n + 1] = 0;
      x[0][2 * n] = 0;
      add_dot_products(x[0] + 2 * n, x[1] + 2 * n, rows, eight_probes);
    }
    // The softmax ignores what a query's scores have in common, and a summary takes care of what a key's have.
    UNROLL
    for (int r = 0; r < 2; r++) {
      float sum = 0;
      UNROLL
      for (int i = 0; i < SUMMARY_PROBES / 4; i++)
        sum += x[r][i];
      row_mean[r] = warp_reduce<1, 4>(sum, Sum()) / SUMMARY_PROBES;
      UNROLL
      for (int i = 0; i < LANE_USED; i++)
        x[r][i] -= row_mean[r];
    }
  };

  // Every CTA of a head finds the same mean for each probe, and the same scale, from the same sample.
  compute_scores(own.free_token(sample_index(16 * warp + g, own.free_tokens)),
                 own.free_token(sample_index(16 * warp + g + 8, own.free_tokens)));
  UNROLL
  for (int i = 0; i < LANE_USED; i++) {
    const float sum = warp_reduce<4, 32>(x[0][i] + x[1][i], Sum());
    if (g == 0) warp_sums[warp][4 * i + t] = sum;
  }
  __syncthreads();
  float probe_mean[LANE_USED] = {};
  float squares = 0;
  UNROLL
  for (int i = 0; i < LANE_USED; i++) {
    UNROLL
    for (int w = 0; w < SKETCH_WARPS; w++)
      probe_mean[i] += warp_sums[w][4 * i + t] / (16 * SKETCH_WARPS);
    UNROLL
    for (int r = 0; r < 2; r++)
      squares = fmaf(x[r][i] - probe_mean[i], x[r][i] - probe_mean[i], squares);
  }
  squares = warp_reduce<1, 32>(squares, Sum());
  if (lane == 0) warp_squares[warp] = squares;
  __syncthreads();
  squares = warp_reduce<1, SKETCH_WARPS>(warp_squares[lane % SKETCH_WARPS], Sum());
  const float inv_scale = SKETCH_STDDEV * rsqrtf(squares / (16 * SKETCH_WARPS * USED_PROBES) + 1e-30f);
  const float scale_log2 = params.scale * LOG2_E;
  if (at.operand == KEYS && at.index == 0 && threadIdx.x == 0) {
    params.sketch_scales[at.batch * own.heads + at.head] = scale_log2 / fmaxf(inv_scale, 1e-20f);
  }

  // Score, quantise and store the CTA's own tokens.
  _Pragma("unroll 1")
  for (int start = first + 16 * warp; start < end; start += 16 * SKETCH_WARPS) {
    compute_scores(min(start + g, end - 1), min(start + g + 8, end - 1));
    UNROLL
    for (int r = 0; r < 2; r++) {
      UNROLL
      for (int i = 0; i < LANE_USED; i++)
        x[r][i] = (x[r][i] - probe_mean[i]) * inv_scale;
      if (start + g + 8 * r >= end) continue;
      const i64 token = at.first_token + start + g + 8 * r;
      const uint2 bytes = {pack_int8x4_sat(x[r]), pack_int8x4_sat(x[r] + 4)};
      if constexpr (USED_PROBES < PROBES) {
        ((uint2*)(own.sketches + 4 * token + t))[at.operand == QUERIES] = bytes;
      } else {
        own.sketches[4 * token + t] = {bytes.x, bytes.y, pack_int8x4_sat(x[r] + 8), pack_int8x4_sat(x[r] + 12)};
      }
      if (at.operand == KEYS && t == 0) params.mean_scores[token] = row_mean[r] * scale_log2;
    }
  }
}

KERNEL(SKETCH_THREADS, 2)
void sketch_separate(const __grid_constant__ RegroupParams params) { sketch<PROBES>(params); }

// For a shared order, each operand writes half of a sketch. With fewer probes more CTAs fit, and their loads overlap.
KERNEL(SKETCH_THREADS, HEAD_DIM == 64 ? 4 : 3)
void sketch_shared(const __grid_constant__ RegroupParams params) { sketch<PROBES / 2>(params); }
