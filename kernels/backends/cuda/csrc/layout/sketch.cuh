// A token's sketch: its scores against the probes as a query and as a key, a byte each.
#pragma once
#include "layout/head_sample.cuh"

constexpr int SKETCH_WORDS = 2 * PROBES / 4;

// Word g has the scores against probes g and g + 8: the two of the query, and then the two of the key.
struct __align__(32) Sketch {
  u32 words[SKETCH_WORDS];
};

// Of a warp's eight tokens, lane 4g + t has word g of tokens 2t and 2t + 1. A side that is not added stays zero.
struct LaneSketches {
  float features[2][4] = {};

  DEV void add(bool as_keys, const Projection& projection, const RowFragment& row) {
    const float2 offsets = projection.offsets[threadIdx.x % 32 / 4];
    float scores[2][2] = {{offsets.x, offsets.x}, {offsets.y, offsets.y}};
    projection.add_scores(scores, row);
    UNROLL
    for (int i = 0; i < 4; i++) {
      const float feature = scores[i / 2][i % 2] * projection.scale;
      features[i % 2][2 * as_keys + i / 2] = fabsf(feature) < HUGE_FLOAT ? fminf(fmaxf(feature, -127), 127) : 0;
    }
  }

  DEV void store(Sketch* first, int count) const {
    UNROLL
    for (int i = 0; i < 2; i++) {
      const int token = threadIdx.x % 4 * 2 + i;
      if (token < count) first[token].words[threadIdx.x % 32 / 4] = pack_int8x4(features[i]);
    }
  }
};
