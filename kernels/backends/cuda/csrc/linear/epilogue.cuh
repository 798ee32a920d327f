// The queries' half of SLA's linear branch, run as an attention kernel writes its rows.
// Each feature stands for a mean of V, already projected. A query averages those by its features times the keys'.
#pragma once
#include "layout/params.cuh"
#include "linear/feature_maps.cuh"

struct LinearEpilogue {
  RowFragment weights[2];  // of each feature's mean, for the lane's two rows

  DEV void compute_weights(const LinearParams& linear, int batch, int key_head, int r, const RowFragment& q) {
    const float* k_sums = (const float*)linear.k_sums.row(batch, key_head, threadIdx.x % 4 * 8);
    float x[LANE_CHANNELS];
    float sum = 0;
    apply_feature_map(x, q, linear.feature_map, linear.channels);
    UNROLL
    for (int i = 0; i < LANE_CHANNELS; i++) {
      x[i] *= __ldg(k_sums + i / 8 * 32 + i % 8);
      sum += x[i];
    }
    weights[r] = pack_row_fragment(x, 1.f / (warp_reduce<1, 4>(sum, Sum()) + LINEAR_EPSILON));
  }

  // Adds the branch to the lane's chunk `i` of its two rows.
  DEV void add_to_output(float (&o)[2][8], const LinearParams& linear, int batch, int key_head, int i) const {
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    UNROLL
    for (int j = 0; j < 8; j += 2) {
      const int channel = 8 * (4 * i + g / 2) + j + g % 2;
      const RowFragment means = load_row_fragment(linear.means.row(batch, key_head, channel), ROW_CHUNKS);
      const float2 bias = __ldg((const float2*)(linear.bias + 8 * (4 * i + t) + j));
      UNROLL
      for (int r = 0; r < 2; r++) {
        o[r][j] += bias.x;
        o[r][j + 1] += bias.y;
      }
      add_dot_products(o[0] + j, o[1] + j, weights, means);
    }
  }
};
