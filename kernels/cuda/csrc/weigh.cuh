// Finds how each regrouped tile's keys share in its summary, and the summary's bias. kernels/regroup.py has the formula.
#pragma once
#include "sides.cuh"

constexpr int WEIGH_WARPS = 4, MOST_KEYS = 128;

// A warp takes a tile: first a key to each lane, and then a probe.
extern "C" __global__ __launch_bounds__(32 * WEIGH_WARPS) void weigh_tiles(const __grid_constant__ RegroupJob job) {
  __shared__ uint2 scores[WEIGH_WARPS][MOST_KEYS][4];
  __shared__ float2 logit_and_share[WEIGH_WARPS][MOST_KEYS];
  const Side& keys = job.sides[KEYS];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, tiles = ceil_div(keys.tokens, keys.block_size);
  const i64 number = (i64)blockIdx.x * WEIGH_WARPS + warp, head = number / tiles, first_token = head * keys.tokens;
  if (head >= job.batches * keys.heads) return;
  const int first = number % tiles * keys.block_size, count = min(keys.block_size, keys.tokens - first);
  const int* order = keys.orders + job.level % 2 * (i64)job.batches * keys.heads * keys.tokens + first_token + first;

  float leans[MOST_KEYS / 32], logits[MOST_KEYS / 32], top = -HUGE_FLOAT, total = 0, mean_lean = 0;
  UNROLL for (int i = 0; i < MOST_KEYS / 32; i++) {
    const int key = 32 * i + lane, token = __ldg(order + min(key, count - 1));
    UNROLL for (int t = 0; t < 4; t++) scores[warp][key][t] = __ldg((const uint2*)(keys.sketches + 4 * (first_token + token) + t));
    leans[i] = __ldg(job.leans + first_token + token);
    logits[i] = key < count ? keys.bias_of(head / keys.heads, head % keys.heads, token) : MINUS_INFINITY;
    top = fmaxf(top, leans[i] + logits[i]);
  }
  top = across_lanes<1, 32>(top, Max());
  UNROLL for (int i = 0; i < MOST_KEYS / 32; i++) leans[i] -= top, logits[i] += leans[i], total += exp2_fast(logits[i]);
  total = across_lanes<1, 32>(total, Sum());
  UNROLL for (int i = 0; i < MOST_KEYS / 32; i++) {
    const int key = 32 * i + lane;
    const float share = total == 0 ? 0 : exp2_fast(logits[i]) / total;
    mean_lean = fmaf(share, leans[i], mean_lean), logit_and_share[warp][key] = {logits[i], share};
    if (key < count) job.shares[first_token + first + key] = share;
  }
  mean_lean = across_lanes<1, 32>(mean_lean, Sum());
  __syncwarp();

  const float step = __ldg(job.steps + head);
  const auto score = [&](int key) { return step * ((const signed char*)scores[warp][key])[lane]; };
  float best = -HUGE_FLOAT, mean_score = 0, mass = 0;
  _Pragma("unroll 8") for (int key = 0; key < keys.block_size; key++) {
    best = fmaxf(best, logit_and_share[warp][key].x + score(key));
    mean_score = fmaf(logit_and_share[warp][key].y, score(key), mean_score);
  }
  _Pragma("unroll 8") for (int key = 0; key < keys.block_size; key++) mass += exp2_fast(logit_and_share[warp][key].x + score(key) - best);
  const float bias = across_lanes<1, 32>(best + log2_fast(mass) - mean_score, Sum()) / SUMMARY_PROBES - mean_lean;
  if (lane == 0) job.summary_bias[number] = total == 0 ? MINUS_INFINITY : bias;
}
