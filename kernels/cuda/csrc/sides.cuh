// The argument of the regrouping kernels. job.py mirrors this file.
#pragma once
#include "view.cuh"

constexpr int PROBES = 64, SUMMARY_PROBES = PROBES / 2;
enum { QUERIES, KEYS };

// The queries, or the keys.
struct Side {
  View x, bias;
  uint4* sketches;  // [batch][heads][tokens]: a signed byte for each probe
  int* orders;      // [2][batch][heads][tokens]: each level reads one and writes the other
  u16* bins;        // [batch][heads][tokens]
  Pinned pinned;
  int heads, tokens, free_tokens, block_size;

  DEV float bias_of(int batch, int head, int token) const { return bias.data ? __ldg((const float*)bias.row(batch, head, token)) : 0.f; }
  DEV int free_token(int n) const { return pinned.nth_free(n, block_size); }
};

struct RegroupJob {
  Side sides[2];
  float* leans;         // [batch][key heads][tokens]: each key's mean score against the probes, in octaves
  float* steps;         // [batch][key heads]: the octaves in one unit of a key's sketch
  float* shares;        // [batch][key heads][positions]
  float* summary_bias;  // [batch][key heads][tiles]
  int batches, row_chunks, level;
  int one_order;  // both sides then have the same sketches, half of each from either side, and the same orders
  float scale;
};

// Each head of each side gets the same number of thread blocks.
struct Part {
  int side, batch, head, index;
  i64 first_token, order_size;

  DEV Part(const RegroupJob& job, bool keys_only) {
    const int query_heads = keys_only ? 0 : job.sides[QUERIES].heads, heads = query_heads + job.sides[KEYS].heads;
    head = blockIdx.x % heads, batch = blockIdx.x / heads % job.batches, index = blockIdx.x / heads / job.batches;
    side = head >= query_heads, head -= side * query_heads;
    const Side& own = job.sides[side];
    first_token = ((i64)batch * own.heads + head) * own.tokens, order_size = (i64)job.batches * own.heads * own.tokens;
  }
};

// The n-th of a sample of `count` places. Steps of the golden ratio never fall in time with a frame's rows.
DEV int spread(int n, int count) { return __umulhi(n * 0x9E3779B9u, count); }
