// One attention call as every kernel sees it, and the layout of its scratch space. job.py mirrors this file.
#pragma once
#include "tile.cuh"
#include "view.cuh"

// One sequence of the batch, cut into units: key tiles, or blocks of queries. Units are numbered through the batch.
struct Span { int batch, start, length, first_unit; };

// The queries or the keys of a batch.
struct Sequences {
  const int* starts;  // where sequences of different lengths lie end to end; null if each has `tokens`
  int count, tokens;

  // Giving each sequence one unit more than its tokens need numbers the units without a prefix sum.
  DEV int units(int size, int spare = 0) const { return starts ? tokens / size + count : count * (ceil_div(tokens, size) + spare); }

  DEV Span span(int batch, int size, int spare = 0) const {
    if (!starts) return {batch, 0, tokens, batch * (ceil_div(tokens, size) + spare)};
    // The host cannot check these while a graph is captured.
    const int start = min(max(starts[batch], 0), tokens), stop = min(max(starts[batch + 1], start), tokens);
    return {batch, start, stop - start, start / size + batch};
  }

  DEV int batch_of(int unit, int size, int spare = 0) const {
    if (!starts) return unit / (ceil_div(tokens, size) + spare);
    int low = 0;
    for (int high = count - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (span(middle, size).first_unit <= unit) low = middle;
      else high = middle - 1;
    }
    return low;
  }
};

// Per sequence and key head. K's centre is held in K's own type, so that the tensor cores can subtract it.
struct __align__(16) Channels {
  u16 k_centre[HEAD_DIM];
  float v_centre[HEAD_DIM], v_scale[HEAD_DIM], v_offset[HEAD_DIM];
  float visible_keys;
};

// Per key head, each is a [HEAD_DIM][tile_slots] array. VISIBLE_KEYS fills only channel 0.
enum Statistic { K_MEAN, V_MEAN, V_HIGHEST, V_NEGATED_LOWEST, VISIBLE_KEYS, STATISTICS };
static_assert(STATISTICS * HEAD_DIM * sizeof(float) <= TILE_BIAS, "the statistics borrow the tiles' memory");

// SLA's linear branch, as the keys leave it (linear_keys.cu).
struct Linear {
  View means;   // [channel][feature]: each feature's mean of V, projected
  View totals;  // a float per feature
  const float* bias;
  int feature_map, channels;
};

// A route is a count, that many tiles, and with summaries a bit for each key tile that is among them.
struct Job {
  View q, k, v, out, lse;
  View key_bias;                                // a float per key, in octaves: at most 0, and -inf if hidden
  View block_mask;                              // a byte per block
  View k_summaries, v_summaries, summary_bias;  // each key tile as one token
  View query_order, key_order;                  // an int per position
  View key_shares;                              // a float per position: its share in its summary, if not an equal one
  Linear linear;
  Pinned pinned_queries, pinned_keys;
  Sequences queries, keys;
  float* statistics;
  Channels* channels;
  u32* routes;      // [batch][heads][query blocks][route_words]
  char* tiles;      // [key_heads][tile_slots][tile_bytes]; a sequence's summary tiles follow its key tiles
  float* residues;  // [key_heads][HEAD_DIM][tile_slots]: what rounding took from each tile's sum of V
  int heads, key_heads, row_chunks;
  int tile_slots, tile_bytes, summary_tiles, kept_tiles;
  int route_queries, route_words, blocks_per_router, mask_queries, mask_keys;
  int causal;
  float scale;

  DEV int key_head(int head) const { return head / (heads / key_heads); }
  DEV Span key_span(int batch) const { return keys.span(batch, TILE_KEYS, summary_tiles); }
  DEV Channels& channels_of(int batch, int key_head) const { return channels[(i64)batch * key_heads + key_head]; }
  DEV float* statistic(int key_head, int which, int channel) const {
    return statistics + (((i64)key_head * STATISTICS + which) * HEAD_DIM + channel) * tile_slots;
  }
  DEV float* residue(int key_head, int channel) const { return residues + ((i64)key_head * HEAD_DIM + channel) * tile_slots; }
  DEV char* tile(int key_head, int slot) const { return tiles + ((i64)key_head * tile_slots + slot) * tile_bytes; }
  DEV int routes_per_head() const { return ceil_div(queries.tokens, route_queries); }
  DEV u32* route(int batch, int head, int block) const {
    return routes + (((i64)batch * heads + head) * routes_per_head() + block) * route_words;
  }
  DEV int route_bits() const { return 1 + kept_tiles + summary_tiles; }
};
