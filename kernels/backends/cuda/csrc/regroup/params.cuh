// The argument of the regrouping kernels. params.py mirrors this file.
#pragma once
#include "layout/head_sample.cuh"

static_assert(SKETCH_FEATURES == 2 * PROBES, "a sketch has PROBES features of a query and as many of a key");
constexpr int SKETCH_CHUNKS = SKETCH_FEATURES / 8;
constexpr int BINS = SPLIT_THREADS;

struct RegroupParams {
  View q, k, v;
  Tokens queries, keys;
  View order;                // the result: an int per position
  HeadSample* samples;       // [batch][key heads]
  const AttentionRow* rows;  // [batch][heads][num_rows]: exact rows, if queries and keys share the order
  Chunk* sketches;           // [batch][sorted heads][tokens][SKETCH_CHUNKS]
  int* orders;               // [2][batch][sorted heads][tokens]: each level reads one and writes the other
  u8* bins;                  // [batch][sorted heads][positions]
  int* histograms;           // [batch][sorted heads][segments][BINS]
  int batches;
  int heads, key_heads;
  int row_chunks;
  int num_rows;
  int sorts_queries, sorts_keys;  // both, for one order that they share; neither, if only the means are wanted
  int level;                      // of the tree of splits

  DEV const Tokens& sorted() const { return sorts_keys ? keys : queries; }
  DEV int sorted_heads() const { return sorts_keys ? key_heads : heads; }
};

// What a CTA works on. Heads vary fastest, as they do in most models' memory.
struct HeadPart {
  int batch;
  int head;
  int index;
  i64 first_token;  // the head's, in the [batch][sorted heads][tokens] arrays

  DEV HeadPart(const RegroupParams& params) {
    head = blockIdx.x % params.sorted_heads();
    batch = blockIdx.x / params.sorted_heads() % params.batches;
    index = blockIdx.x / params.sorted_heads() / params.batches;
    first_token = ((i64)batch * params.sorted_heads() + head) * params.sorted().count;
  }

  DEV int* order_of_level(const RegroupParams& params, int level) const {
    return params.orders + (i64)(level % 2) * params.batches * params.sorted_heads() * params.sorted().count +
           first_token;
  }

  // The token at a visible position, before this level's split.
  DEV int token(const RegroupParams& params, int position) const {
    if (params.level == 0) return params.sorted().at(batch, head, position);
    return __ldg(order_of_level(params, params.level) + position);
  }

  DEV Chunk* sketch(const RegroupParams& params, int token) const {
    return params.sketches + (first_token + token) * SKETCH_CHUNKS;
  }
};
