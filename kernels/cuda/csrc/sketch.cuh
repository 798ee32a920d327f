// Describes each token by its scores against a sample of the other side's tokens, rounded to bytes.
#pragma once
#include "lane_row.cuh"
#include "sides.cuh"

constexpr int SKETCH_THREADS = 256, SKETCH_WARPS = SKETCH_THREADS / 32, SKETCH_TOKENS = 1024, LANE_PROBES = PROBES / 4;
constexpr float STEPS_PER_DEVIATION = 28;

// A hidden key reads as zeros, so that what it holds changes nothing.
DEV LaneRow load_visible(const RegroupJob& job, const Side& side, int batch, int head, int token) {
  return load_lane_row(side.x.row(batch, head, token), side.bias_of(batch, head, token) == MINUS_INFINITY ? 0 : job.row_chunks);
}

DEV u32 saturated_bytes(const float* four) {
  u32 bytes[4];
  UNROLL for (int i = 0; i < 4; i++) asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(bytes[i]) : "f"(four[i]));
  return pack_bytes(bytes[0], bytes[1], bytes[2], bytes[3]);
}

template <int USED> DEV void sketch(const RegroupJob& job) {
  constexpr int LANE_USED = USED / 4;
  __shared__ Chunk probes[USED / 8][LANE_CHUNKS][32];
  __shared__ float warp_sums[SKETCH_WARPS][USED], warp_squares[SKETCH_WARPS];
  const Part at(job, false);
  const Side &own = job.sides[at.side], &other = job.sides[1 - at.side];
  const int first = at.index * SKETCH_TOKENS, end = min(first + SKETCH_TOKENS, own.tokens);
  if (first >= end) return;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  for (int token = first + threadIdx.x; token < end && (at.side == KEYS || !job.one_order); token += SKETCH_THREADS)
    own.orders[at.first_token + token] = own.orders[at.order_size + at.first_token + token] = token;

  // Keys are probed by every query head that shares them.
  const int probe = threadIdx.x / 4, sharing = job.sides[QUERIES].heads / job.sides[KEYS].heads;
  const int probe_head = at.side == KEYS ? at.head * sharing + probe % sharing : at.head / sharing;
  const LaneRow loaded = load_visible(job, other, at.batch, probe_head, other.free_token(spread(probe, other.free_tokens)));
  UNROLL for (int i = 0; i < LANE_CHUNKS && probe < USED; i++) probes[warp][i][lane] = loaded.chunk[i];
  __syncthreads();

  float x[2][LANE_USED], mean[2];
  const auto score = [&](int upper_token, int lower_token) {
    const LaneRow rows[2] = {load_visible(job, own, at.batch, at.head, upper_token), load_visible(job, own, at.batch, at.head, lower_token)};
    UNROLL for (int n = 0; n < USED / 8; n++) {
      LaneRow eight;
      UNROLL for (int i = 0; i < LANE_CHUNKS; i++) eight.chunk[i] = probes[n][i][afresh(lane)];
      x[0][2 * n] = x[0][2 * n + 1] = x[1][2 * n] = x[1][2 * n + 1] = 0;
      add_dot_products(x[0] + 2 * n, x[1] + 2 * n, rows, eight);
    }
    // The softmax ignores what a query's scores have in common, and a summary takes care of what a key's have.
    UNROLL for (int r = 0; r < 2; r++) {
      float total = 0;
      UNROLL for (int i = 0; i < SUMMARY_PROBES / 4; i++) total += x[r][i];
      mean[r] = across_lanes<1, 4>(total, Sum()) / SUMMARY_PROBES;
      UNROLL for (int i = 0; i < LANE_USED; i++) x[r][i] -= mean[r];
    }
  };

  // Every block of a head finds the same centre and step, from the same sample.
  score(own.free_token(spread(16 * warp + g, own.free_tokens)), own.free_token(spread(16 * warp + g + 8, own.free_tokens)));
  UNROLL for (int i = 0; i < LANE_USED; i++) {
    const float sum = across_lanes<4, 32>(x[0][i] + x[1][i], Sum());
    if (g == 0) warp_sums[warp][4 * i + t] = sum;
  }
  __syncthreads();
  float centre[LANE_USED] = {}, squares = 0;
  UNROLL for (int i = 0; i < LANE_USED; i++) {
    UNROLL for (int w = 0; w < SKETCH_WARPS; w++) centre[i] += warp_sums[w][4 * i + t] / (16 * SKETCH_WARPS);
    UNROLL for (int r = 0; r < 2; r++) squares = fmaf(x[r][i] - centre[i], x[r][i] - centre[i], squares);
  }
  squares = across_lanes<1, 32>(squares, Sum());
  if (lane == 0) warp_squares[warp] = squares;
  __syncthreads();
  squares = across_lanes<1, SKETCH_WARPS>(warp_squares[lane % SKETCH_WARPS], Sum());
  const float factor = STEPS_PER_DEVIATION * rsqrtf(squares / (16 * SKETCH_WARPS * USED) + 1e-30f);
  const float octaves = job.scale * LOG2_E;
  if (at.side == KEYS && at.index == 0 && threadIdx.x == 0) job.steps[at.batch * own.heads + at.head] = octaves / fmaxf(factor, 1e-20f);

  _Pragma("unroll 1") for (int start = first + 16 * warp; start < end; start += 16 * SKETCH_WARPS) {
    score(min(start + g, end - 1), min(start + g + 8, end - 1));
    UNROLL for (int r = 0; r < 2; r++) {
      UNROLL for (int i = 0; i < LANE_USED; i++) x[r][i] = (x[r][i] - centre[i]) * factor;
      if (start + g + 8 * r >= end) continue;
      const i64 token = at.first_token + start + g + 8 * r;
      const uint2 bytes = {saturated_bytes(x[r]), saturated_bytes(x[r] + 4)};
      if constexpr (USED < PROBES) ((uint2*)(own.sketches + 4 * token + t))[at.side == QUERIES] = bytes;
      else own.sketches[4 * token + t] = {bytes.x, bytes.y, saturated_bytes(x[r] + 8), saturated_bytes(x[r] + 12)};
      if (at.side == KEYS && t == 0) job.leans[token] = mean[r] * octaves;
    }
  }
}

extern "C" __global__ __launch_bounds__(SKETCH_THREADS, 2) void sketch_wholes(const __grid_constant__ RegroupJob job) { sketch<PROBES>(job); }
// For one order. With fewer probes more blocks fit, and their loads overlap.
extern "C" __global__ __launch_bounds__(SKETCH_THREADS, HEAD_DIM == 64 ? 4 : 3) void sketch_halves(const __grid_constant__ RegroupJob job) { sketch<PROBES / 2>(job); }
