// Attention in 16 bits, for the few rows and the few keys that get it. A CTA takes EXACT_ROWS queries at a time.
#pragma once
#include "ptx/copy.cuh"
#include "sparse/params.cuh"

constexpr int EXACT_THREADS = 2 * EXACT_ROWS;
constexpr int EXACT_WARPS = EXACT_THREADS / 32;

// The spare chunks spread the loads over the banks.
struct __align__(16) ExactStage {
  Chunk k[EXACT_STEP_KEYS][ROW_CHUNKS + 4];
  Chunk v[EXACT_STEP_KEYS][ROW_CHUNKS + 1];
  float bias[EXACT_STEP_KEYS];
};

// Online softmax for one of a lane's two rows. The sums are this lane's part.
struct ExactRow {
  int token;
  float acc_o[HEAD_DIM / 4] = {};
  float row_max = -HUGE_FLOAT;
  float row_sum = 0;
  float own_sum = 0;
  float near_sum = 0;

  // Turns scores, in log2 units, into probabilities.
  DEV void softmax(float (&p)[EXACT_STEP_KEYS / 4], int first_key) {
    float step_max = p[0];
    UNROLL
    for (int i = 1; i < EXACT_STEP_KEYS / 4; i++)
      step_max = fmaxf(step_max, p[i]);
    const float new_max = fmaxf(row_max, warp_reduce<1, 4>(step_max, Max()));
    if (new_max > row_max) {
      const float rescale = exp2_fast(row_max - new_max);
      row_max = new_max;
      row_sum *= rescale;
      own_sum *= rescale;
      near_sum *= rescale;
      UNROLL
      for (int i = 0; i < HEAD_DIM / 4; i++)
        acc_o[i] *= rescale;
    }
    UNROLL
    for (int i = 0; i < EXACT_STEP_KEYS / 4; i++) {
      p[i] = exp2_fast(p[i] - row_max);
      row_sum += p[i];
    }
    if (abs(first_key - token) > NEAR_TOKENS + EXACT_STEP_KEYS) return;
    UNROLL
    for (int i = 0; i < EXACT_STEP_KEYS / 4; i++) {
      const int distance = abs(first_key + i / 2 * 8 + (int)threadIdx.x % 4 * 2 + i % 2 - token);
      own_sum += distance == 0 ? p[i] : 0;
      near_sum += distance != 0 && distance <= NEAR_TOKENS ? p[i] : 0;
    }
  }

  DEV void store(AttentionRow& row) const {
    const float sum = warp_reduce<1, 4>(row_sum, Sum());
    const float inv_sum = sum == 0 ? 0 : __fdividef(1.f, sum);
    UNROLL
    for (int i = 0; i < HEAD_DIM / 4; i += 2)
      ((float2*)row.out)[2 * i + threadIdx.x % 4] = {acc_o[i] * inv_sum, acc_o[i + 1] * inv_sum};
    const float own_share = warp_reduce<1, 4>(own_sum, Sum()) * inv_sum;
    const float near_share = warp_reduce<1, 4>(near_sum, Sum()) * inv_sum;
    if (threadIdx.x % 4) return;
    row.lse_log2 = row_max + log2_fast(sum);
    row.own_share = own_share;
    row.near_share = near_share;
    row.token = token;
  }
};

// Adds one stage's keys to a lane's two rows.
DEV void attend_stage(ExactRow (&rows)[2], const RowFragment (&q)[2], const ExactStage& stage, float scale,
                      int first_key) {
  const int lane = threadIdx.x % 32;

  // S = Q K^T.
  float p[2][EXACT_STEP_KEYS / 4] = {};
  UNROLL
  for (int n = 0; n < EXACT_STEP_KEYS / 8; n++)
    add_dot_products(p[0] + 2 * n, p[1] + 2 * n, q, row_fragment(stage.k[8 * n + lane / 4]));

  // P = softmax(S).
  UNROLL
  for (int r = 0; r < 2; r++) {
    UNROLL
    for (int i = 0; i < EXACT_STEP_KEYS / 4; i++)
      p[r][i] = fmaf(p[r][i], scale * LOG2_E, stage.bias[i / 2 * 8 + lane % 4 * 2 + i % 2]);
    rows[r].softmax(p[r], first_key);
  }

  // O += P V.
  UNROLL
  for (int first = 0; first < EXACT_STEP_KEYS; first += 16) {
    u32 probs[2][2];
    UNROLL
    for (int i = 0; i < 4; i++)
      probs[i / 2][i % 2] = pack_x2(p[i / 2][first / 4 + i % 2 * 2], p[i / 2][first / 4 + i % 2 * 2 + 1]);
    UNROLL
    for (int n = 0; n < HEAD_DIM / 16; n++) {
      u32 v[4];
      ldmatrix_x4_trans(v, &stage.v[first + lane % 16][2 * n + lane / 16]);
      UNROLL
      for (int half = 0; half < 4; half += 2) {
        const int column = 4 * n + half;
        mma_m16n8k16(rows[0].acc_o + column, rows[1].acc_o + column, probs[0], probs[1], v[half], v[half + 1]);
      }
    }
  }
}
