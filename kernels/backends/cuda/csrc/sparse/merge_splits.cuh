// Joins each row's attention to several ranges of the keys. A warp takes a row.
#pragma once
#include "sparse/params.cuh"

KERNEL(MERGE_THREADS)
void merge_splits(const __grid_constant__ MergeParams params) {
  wait_for_earlier_kernels();
  const int row = blockIdx.x * (MERGE_THREADS / 32) + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  if (row >= params.rows) return;
  const AttentionRow* parts = params.partial_rows + (i64)row * params.splits;
  const int first_channel = 4 * lane % HEAD_DIM;

  float top = -HUGE_FLOAT;
  for (int split = lane; split < params.splits; split += 32)
    top = fmaxf(top, parts[split].lse_log2);
  top = warp_reduce<1, 32>(top, Max());

  float out[4] = {};
  float sum = 0;
  float own_share = 0;
  float near_share = 0;
  _Pragma("unroll 8")
  for (int split = 0; split < params.splits; split++) {
    const AttentionRow& part = parts[split];
    const float weight = exp2_fast(part.lse_log2 - top);
    const float4 four = __ldg((const float4*)(part.out + first_channel));
    out[0] = fmaf(weight, four.x, out[0]);
    out[1] = fmaf(weight, four.y, out[1]);
    out[2] = fmaf(weight, four.z, out[2]);
    out[3] = fmaf(weight, four.w, out[3]);
    sum += weight;
    own_share = fmaf(weight, part.own_share, own_share);
    near_share = fmaf(weight, part.near_share, near_share);
  }

  const float inv_sum = sum == 0 ? 0 : 1.f / sum;
  AttentionRow& merged = params.merged_rows[row];
  if (4 * lane < HEAD_DIM) {
    *(float4*)(merged.out + first_channel) = {out[0] * inv_sum, out[1] * inv_sum, out[2] * inv_sum, out[3] * inv_sum};
  }
  if (lane == 0) {
    merged.lse_log2 = top + log2_fast(sum);
    merged.own_share = own_share * inv_sum;
    merged.near_share = near_share * inv_sum;
    merged.token = parts[0].token;
  }
}
