// Adds up the splits of linear_kv_sums, and takes each feature's mean of V through the trained weight.
#pragma once
#include "layout/tensor_view.cuh"

// params.py mirrors this.
struct KvSumsParams {
  View k, v;
  const float* weight;  // [channels][channels]
  const float* bias;    // [channels]
  float* kv_sums;       // [batch][heads][splits][feature][channel]
  float* k_sums;        // [batch][heads][splits][feature]
  // What linear/epilogue.cuh reads.
  Chunk* means;        // [batch][heads][channel][feature]
  float* k_totals;     // [batch][heads][feature]
  float* padded_bias;  // [HEAD_DIM]
  int heads;
  int tokens;
  int splits;
  int row_chunks;
  int feature_map;
  int channels;
};

// A CTA takes a chunk of eight features of one head.
KERNEL(KV_SUMS_THREADS)
void linear_project_means(const __grid_constant__ KvSumsParams params) {
  wait_for_earlier_kernels();
  __shared__ __align__(16) float means[8][HEAD_DIM];
  const i64 head = blockIdx.x / ROW_CHUNKS;
  const int chunk = blockIdx.x % ROW_CHUNKS;
  if (blockIdx.x == 0 && threadIdx.x < HEAD_DIM) {
    params.padded_bias[threadIdx.x] = threadIdx.x < params.channels ? params.bias[threadIdx.x] : 0;
  }

  // A thread sums four channels of one feature.
  const int own_feature = 4 * threadIdx.x / HEAD_DIM;
  const int quarter = threadIdx.x % (HEAD_DIM / 4);
  float4 sum = {};
  float total = 0;
  _Pragma("unroll 8")
  for (int split = 0; split < params.splits; split++) {
    const i64 row = (head * params.splits + split) * HEAD_DIM + 8 * chunk + own_feature;
    const float4 part = __ldg((const float4*)(params.kv_sums + row * HEAD_DIM) + quarter);
    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    total += __ldg(params.k_sums + row);
  }
  const float divisor = total > 0 ? total : 1;
  ((float4*)means[own_feature])[quarter] = {sum.x / divisor, sum.y / divisor, sum.z / divisor, sum.w / divisor};
  if (quarter == 0) params.k_totals[head * HEAD_DIM + 8 * chunk + own_feature] = total;
  __syncthreads();

  // Two lanes share a channel of the output, and take the weight's columns in turn.
  const int channel = threadIdx.x / 2;
  const int columns = channel < params.channels ? params.channels : 0;
  float projected[8] = {};
  _Pragma("unroll 16")
  for (int column = threadIdx.x % 2; column < columns; column += 2) {
    const float weight = __ldg(params.weight + channel * params.channels + column);
    UNROLL
    for (int i = 0; i < 8; i++)
      projected[i] = fmaf(means[i][column], weight, projected[i]);
  }
  Chunk packed;
  UNROLL
  for (int i = 0; i < 8; i += 2)
    packed.pair[i / 2] = pack_x2(warp_reduce<1, 2>(projected[i], Sum()), warp_reduce<1, 2>(projected[i + 1], Sum()));
  if (threadIdx.x % 2 == 0) params.means[(head * HEAD_DIM + channel) * ROW_CHUNKS + chunk] = packed;
}
