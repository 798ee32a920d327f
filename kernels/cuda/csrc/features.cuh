// SLA's feature maps.
#pragma once
#include "lane_row.cuh"

enum FeatureMap { SOFTMAX, ELU_PLUS_ONE, RELU };  // in the order of linear.py

// The features of a row's first `channels` channels, and zero for its padding.
DEV void map_features(float (&x)[LANE_CHANNELS], const LaneRow& row, int feature_map, int channels) {
  const int own_channels = channels - threadIdx.x % 4 * 8;
  // Every map takes minus infinity to zero.
  UNROLL for (int i = 0; i < LANE_CHANNELS; i++)
    x[i] = i / 8 * 32 + i % 8 < own_channels ? element(row.chunk[i / 8], i % 8) : MINUS_INFINITY;
  if (feature_map == SOFTMAX) {
    float top = x[0], total = 0;
    UNROLL for (int i = 1; i < LANE_CHANNELS; i++) top = fmaxf(top, x[i]);
    top = across_lanes<1, 4>(top, Max());
    UNROLL for (int i = 0; i < LANE_CHANNELS; i++) total += x[i] = exp2_fast((x[i] - top) * LOG2_E);
    const float inverse = __fdividef(1.f, across_lanes<1, 4>(total, Sum()));
    UNROLL for (int i = 0; i < LANE_CHANNELS; i++) x[i] *= inverse;
  } else {
    UNROLL for (int i = 0; i < LANE_CHANNELS; i++)
      x[i] = feature_map == RELU ? max_or_nan(x[i], 0) : x[i] > 0 ? x[i] + 1 : exp2_fast(x[i] * LOG2_E);
  }
}

DEV LaneRow narrow_row(const float (&x)[LANE_CHANNELS], float factor) {
  LaneRow row;
  UNROLL for (int i = 0; i < LANE_CHANNELS; i += 2) row.chunk[i / 8].pair[i / 2 % 4] = narrow(x[i] * factor, x[i + 1] * factor);
  return row;
}
