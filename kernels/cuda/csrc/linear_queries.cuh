// The queries' half of SLA's linear branch, run as an attention kernel writes its rows.
// Each feature stands for a mean of V, already projected. A query averages those by its features times the keys'.
#pragma once
#include "features.cuh"
#include "job.cuh"

constexpr float LINEAR_EPSILON = 1e-5f;

struct LinearQueries {
  LaneRow shares[2];

  DEV void weigh(const Linear& linear, int batch, int key_head, int r, const LaneRow& query) {
    const float* totals = (const float*)linear.totals.row(batch, key_head, threadIdx.x % 4 * 8);
    float x[LANE_CHANNELS], total = 0;
    map_features(x, query, linear.feature_map, linear.channels);
    UNROLL for (int i = 0; i < LANE_CHANNELS; i++) total += x[i] *= __ldg(totals + i / 8 * 32 + i % 8);
    shares[r] = narrow_row(x, 1.f / (across_lanes<1, 4>(total, Sum()) + LINEAR_EPSILON));
  }

  // Adds the branch to the lane's chunk `i` of its two rows.
  DEV void add(float (&x)[2][8], const Linear& linear, int batch, int key_head, int i) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLL for (int j = 0; j < 8; j += 2) {
      const LaneRow means = load_lane_row(linear.means.row(batch, key_head, 8 * (4 * i + g / 2) + j + g % 2), ROW_CHUNKS);
      const float2 bias = __ldg((const float2*)(linear.bias + 8 * (4 * i + t) + j));
      UNROLL for (int r = 0; r < 2; r++) x[r][j] += bias.x, x[r][j + 1] += bias.y;
      add_dot_products(x[0] + j, x[1] + j, shares, means);
    }
  }
};
