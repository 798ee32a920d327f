// What regrouping and sparse attention both know about a head's tokens. params.py mirrors Tokens and the sizes.
#pragma once
#include "layout/fragment.cuh"

static_assert(HEAD_DIM <= 128, "HEAD_DIM must be 64 or 128 to regroup");
static_assert(PROBES == 16, "PROBES must be 16: the rows of one MMA");

// The n-th of a sample of `count` places. Steps of the golden ratio never fall in time with a frame's rows.
DEV int sample_index(int n, int count) { return __umulhi(n * 0x9E3779B9u, count); }

// The queries or the keys before they are regrouped: first the visible ones, then the hidden, and last the pinned.
// Only the visible ones are sampled and sorted, so that padding changes nothing for them.
struct Tokens {
  View order;    // an int per position, if the tokens do not already lie so
  View visible;  // an int per head, with a key mask
  int count;
  int routed;  // the visible and the hidden

  DEV int num_visible(int batch, int head) const {
    return visible.data ? __ldg((const int*)visible.row(batch, head, 0)) : routed;
  }

  DEV int at(int batch, int head, int position) const { return token_at(order, batch, head, position); }
};

// A token's features are its scores against these probes, plus the offsets, times the scale.
struct Projection {
  uint4 probes[HEAD_DIM / 16][32];  // each lane's A operand for each MMA
  Chunk mean[ROW_CHUNKS];
  float2 offsets[PROBES / 2];  // of probes g and g + 8: the mean's negated scores
  float scale;

  // For a warp's eight rows: scores[r][i] is that of probe g + 8r and row 2t + i.
  DEV void add_scores(float (&scores)[2][2], const RowFragment& row) const {
    UNROLL
    for (int step = 0; step < HEAD_DIM / 16; step++) {
      const uint4 a = probes[step][threadIdx.x % 32];
      const u32 rows[2][2] = {{a.x, a.z}, {a.y, a.w}};
      const u32* b = row.chunk[step / 2].pair + step % 2 * 2;
      mma_m16n8k16(scores[0], scores[1], rows[0], rows[1], b[0], b[1]);
    }
  }
};

// What each token of a key head is measured against.
struct HeadFrame {
  Projection of_queries, of_keys;
  Chunk v_mean[ROW_CHUNKS];
};

// What a sample of one key head's tokens gave.
struct HeadSample : HeadFrame {
  Chunk queries[PROBES][ROW_CHUNKS];  // those that the summaries are fitted to
  int keeps_order;                    // set by choose_scales
};

// One query's attention to all keys, or to a range of them.
struct __align__(16) AttentionRow {
  float out[HEAD_DIM];
  float lse_log2;
  float own_share;   // the probability of the query's own key
  float near_share;  // that of the other keys within NEAR_TOKENS of it
  int token;
};
