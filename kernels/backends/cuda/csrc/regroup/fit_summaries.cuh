// Finds each key's weight in its regrouped tile's summary, and the summary's bias. The version in plain torch has the
// formula.
#pragma once
#include "regroup/params.cuh"

static_assert(MAX_BLOCK_N % 32 == 0, "MAX_BLOCK_N must give each lane the same number of keys");
constexpr int LANE_KEYS = MAX_BLOCK_N / 32;

// A warp takes a tile.
KERNEL(32 * FIT_WARPS)
void fit_summaries(const __grid_constant__ RegroupParams params) {
  __shared__ uint2 scores[FIT_WARPS][MAX_BLOCK_N][4];
  __shared__ float2 logit_and_weight[FIT_WARPS][MAX_BLOCK_N];
  const RegroupOperand& keys = params.operands[KEYS];
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int tiles = ceil_div(keys.tokens, keys.block_size);
  const i64 tile = (i64)blockIdx.x * FIT_WARPS + warp;
  const i64 head = tile / tiles;  // counted through the batch
  const i64 first_token = head * keys.tokens;
  if (head >= params.batches * keys.heads) return;
  const int first = tile % tiles * keys.block_size;
  const int count = min(keys.block_size, keys.tokens - first);
  const int* order =
      keys.orders + params.level % 2 * (i64)params.batches * keys.heads * keys.tokens + first_token + first;

  // With keys across the lanes: the weights are the softmax of each key's mean score and bias.
  float mean_scores[LANE_KEYS];
  float logits[LANE_KEYS];
  float max_logit = -HUGE_FLOAT;
  float sum = 0;
  float weighted_mean_score = 0;
  UNROLL
  for (int i = 0; i < LANE_KEYS; i++) {
    const int key = 32 * i + lane;
    const int token = __ldg(order + min(key, count - 1));
    UNROLL
    for (int t = 0; t < 4; t++)
      scores[warp][key][t] = __ldg((const uint2*)(keys.sketches + 4 * (first_token + token) + t));
    mean_scores[i] = __ldg(params.mean_scores + first_token + token);
    logits[i] = key < count ? keys.bias_of(head / keys.heads, head % keys.heads, token) : MINUS_INFINITY;
    max_logit = fmaxf(max_logit, mean_scores[i] + logits[i]);
  }
  max_logit = warp_reduce<1, 32>(max_logit, Max());
  UNROLL
  for (int i = 0; i < LANE_KEYS; i++) {
    mean_scores[i] -= max_logit;
    logits[i] += mean_scores[i];
    sum += exp2_fast(logits[i]);
  }
  sum = warp_reduce<1, 32>(sum, Sum());
  UNROLL
  for (int i = 0; i < LANE_KEYS; i++) {
    const int key = 32 * i + lane;
    const float weight = sum == 0 ? 0 : exp2_fast(logits[i]) / sum;
    weighted_mean_score = fmaf(weight, mean_scores[i], weighted_mean_score);
    logit_and_weight[warp][key] = {logits[i], weight};
    if (key < count) params.key_weights[first_token + first + key] = weight;
  }
  weighted_mean_score = warp_reduce<1, 32>(weighted_mean_score, Sum());
  __syncwarp();

  // With probes across the lanes: the bias is the tile's log-sum-exp less the summary's score, averaged over them.
  const float sketch_scale = __ldg(params.sketch_scales + head);
  const auto score = [&](int key) { return sketch_scale * ((const signed char*)scores[warp][key])[lane]; };
  float row_max = -HUGE_FLOAT;
  float summary_score = 0;
  float row_sum = 0;
  _Pragma("unroll 8")
  for (int key = 0; key < keys.block_size; key++) {
    row_max = fmaxf(row_max, logit_and_weight[warp][key].x + score(key));
    summary_score = fmaf(logit_and_weight[warp][key].y, score(key), summary_score);
  }
  _Pragma("unroll 8")
  for (int key = 0; key < keys.block_size; key++)
    row_sum += exp2_fast(logit_and_weight[warp][key].x + score(key) - row_max);
  const float bias_log2 =
      warp_reduce<1, 32>(row_max + log2_fast(row_sum) - summary_score, Sum()) / SUMMARY_PROBES - weighted_mean_score;
  if (lane == 0) params.summary_bias[tile] = sum == 0 ? MINUS_INFINITY : bias_log2;
}
