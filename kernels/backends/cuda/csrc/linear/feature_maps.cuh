// SLA's feature maps. config.py numbers them, as FEATURE_MAP_SOFTMAX, FEATURE_MAP_ELU and FEATURE_MAP_RELU.
#pragma once
#include "layout/fragment.cuh"

// The features of a row's first `channels` channels, and zero for its padding.
DEV void apply_feature_map(float (&x)[LANE_CHANNELS], const RowFragment& row, int feature_map, int channels) {
  const int channel_limit = channels - threadIdx.x % 4 * 8;
  // Every map takes minus infinity to zero.
  UNROLL
  for (int i = 0; i < LANE_CHANNELS; i++)
    x[i] = i / 8 * 32 + i % 8 < channel_limit ? element(row.chunk[i / 8], i % 8) : MINUS_INFINITY;

  if (feature_map == FEATURE_MAP_SOFTMAX) {
    float row_max = x[0];
    float row_sum = 0;
    UNROLL
    for (int i = 1; i < LANE_CHANNELS; i++)
      row_max = fmaxf(row_max, x[i]);
    row_max = warp_reduce<1, 4>(row_max, Max());
    UNROLL
    for (int i = 0; i < LANE_CHANNELS; i++) {
      x[i] = exp2_fast((x[i] - row_max) * LOG2_E);
      row_sum += x[i];
    }
    const float inv_sum = __fdividef(1.f, warp_reduce<1, 4>(row_sum, Sum()));
    UNROLL
    for (int i = 0; i < LANE_CHANNELS; i++)
      x[i] *= inv_sum;
  } else {
    // ReLU, or else ELU plus one.
    UNROLL
    for (int i = 0; i < LANE_CHANNELS; i++)
      x[i] = feature_map == FEATURE_MAP_RELU ? max_or_nan(x[i], 0) : x[i] > 0 ? x[i] + 1 : exp2_fast(x[i] * LOG2_E);
  }
}
