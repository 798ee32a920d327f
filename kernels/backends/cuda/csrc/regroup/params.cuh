// The argument of the regrouping kernels. params.py mirrors this file.
#pragma once
#include "layout/sketch.cuh"

struct RegroupParams {
  View q, k, v;
  Tokens queries, keys;
  View order;           // the result: an int per position. Each level of splits changes it in place
  HeadSample* samples;  // [batch][key heads]
  Sketch* sketches;     // [batch][sorted heads][tokens]
  uint2* binned;        // [batch][sorted heads][positions]: the token there, and its bin
  int* histograms;      // [CTAs][bins], where runs have several parts
  int batches;
  int heads, key_heads;
  int row_chunks;
  int sorts_queries, sorts_keys;  // both, for one order that they share; neither, if only the means are wanted
  int level;                      // of the tree of splits
  int parts, is_binned;           // of each run

  DEV const Tokens& sorted() const { return sorts_keys ? keys : queries; }
  DEV int sorted_heads() const { return sorts_keys ? key_heads : heads; }
};

// What a CTA works on. Heads vary fastest, as they do in most models' memory.
struct HeadPart {
  int batch;
  int head, key_head;
  int index;
  const HeadSample* sample;
  Sketch* sketches;
  uint2* binned;
  int* order;

  DEV HeadPart(const RegroupParams& params) {
    head = blockIdx.x % params.sorted_heads();
    key_head = head / (params.sorted_heads() / params.key_heads);
    batch = blockIdx.x / params.sorted_heads() % params.batches;
    index = blockIdx.x / params.sorted_heads() / params.batches;
    sample = params.samples + batch * params.key_heads + key_head;
    const i64 first_token = ((i64)batch * params.sorted_heads() + head) * params.sorted().count;
    sketches = params.sketches + first_token;
    binned = params.binned + first_token;
    order = (int*)params.order.row(batch, head, 0);
  }

  // The tokens that are sorted. The others stay where they are.
  DEV int num_sorted(const RegroupParams& params) const {
    const int visible = params.sorted().num_visible(batch, head);
    return __shfl_sync(FULL_MASK, sample->keeps_order ? 0 : visible, 0);
  }

  // The token at one of their positions, before this level's split.
  DEV int token(const RegroupParams& params, int position) const {
    return params.level ? order[position] : params.sorted().at(batch, head, position);
  }
};
