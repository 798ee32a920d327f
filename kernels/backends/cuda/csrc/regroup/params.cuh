// The argument of the regrouping kernels. params.py mirrors this file.
// A probe is a token sampled from the other operand, and a token's sketch is its scores against the probes.
#pragma once
#include "layout/tensor_view.cuh"

static_assert(PROBES == 64, "PROBES must be 64: four lanes hold a sketch, 16 bytes each");
static_assert(SUMMARY_PROBES == 32, "SUMMARY_PROBES must be 32: fit_summaries gives each a lane");
constexpr int LANE_PROBES = PROBES / 4;

enum { QUERIES, KEYS };

// The queries, or the keys.
struct RegroupOperand {
  View x;
  View bias;
  uint4* sketches;  // [batch][heads][tokens]: a signed byte for each probe
  int* orders;      // [2][batch][heads][tokens]: each level reads one and writes the other
  u16* bins;        // [batch][heads][tokens]
  Pinned pinned;
  int heads;
  int tokens;
  int free_tokens;  // those outside the pinned blocks
  int block_size;

  DEV float bias_of(int batch, int head, int token) const {
    return bias.data ? __ldg((const float*)bias.row(batch, head, token)) : 0.f;
  }

  DEV int free_token(int n) const { return pinned.nth_free(n, block_size); }
};

struct RegroupParams {
  RegroupOperand operands[2];
  float* mean_scores;    // [batch][key heads][tokens]: each key's mean score against the probes, in log2 units
  float* sketch_scales;  // [batch][key heads]: turns a key's sketch into log2 units
  float* key_weights;    // [batch][key heads][positions]: each key's weight in its summary
  float* summary_bias;   // [batch][key heads][tiles]
  int batches;
  int row_chunks;
  int level;         // of the tree of splits
  int shared_order;  // both operands then have the same sketches, half of each from either, and the same orders
  float scale;
};

// What a CTA works on. Each head of each operand gets the same number of CTAs, and `index` counts them.
struct BlockIndex {
  int operand;
  int batch;
  int head;
  int index;
  i64 first_token;  // the head's, in the operand's [batch][heads][tokens] arrays
  i64 order_size;

  DEV BlockIndex(const RegroupParams& params, bool keys_only) {
    const int query_heads = keys_only ? 0 : params.operands[QUERIES].heads;
    const int heads = query_heads + params.operands[KEYS].heads;
    head = blockIdx.x % heads;
    batch = blockIdx.x / heads % params.batches;
    index = blockIdx.x / heads / params.batches;
    operand = head >= query_heads;
    head -= operand * query_heads;
    const RegroupOperand& own = params.operands[operand];
    first_token = ((i64)batch * own.heads + head) * own.tokens;
    order_size = (i64)params.batches * own.heads * own.tokens;
  }
};

// The n-th of a sample of `count` places. Steps of the golden ratio never fall in time with a frame's rows.
DEV int sample_index(int n, int count) { return __umulhi(n * 0x9E3779B9u, count); }
