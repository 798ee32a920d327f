// One attention call as every kernel sees it, and the layout of its scratch space. params.py mirrors this file.
#pragma once
#include "layout/kv_tile.cuh"
#include "layout/mask_tile.cuh"
#include "layout/tensor_view.cuh"

// One sequence of the batch, cut into blocks of keys or of queries. Blocks are numbered through the whole batch.
struct SeqInfo {
  int batch;
  int start;
  int length;
  int first_block;
};

// The queries or the keys of a batch. `size` is a block's tokens; `spare` more blocks follow each sequence's own.
struct Sequences {
  const int* cu_seqlens;  // where sequences of different lengths lie end to end; null if each has `tokens`
  int count;
  int tokens;

  // Giving each sequence one block more than its tokens need numbers the blocks without a prefix sum.
  DEV int num_blocks(int size, int spare = 0) const {
    return cu_seqlens ? tokens / size + count : count * (ceil_div(tokens, size) + spare);
  }

  DEV SeqInfo info(int batch, int size, int spare = 0) const {
    if (!cu_seqlens) return {batch, 0, tokens, batch * (ceil_div(tokens, size) + spare)};
    // The host cannot check these while a graph is captured.
    const int start = min(max(cu_seqlens[batch], 0), tokens);
    const int stop = min(max(cu_seqlens[batch + 1], start), tokens);
    return {batch, start, stop - start, start / size + batch};
  }

  DEV int batch_of(int block, int size, int spare = 0) const {
    if (!cu_seqlens) return block / (ceil_div(tokens, size) + spare);
    int low = 0;
    int high = count - 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (info(middle, size).first_block <= block) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// Per sequence and key head.
struct __align__(16) ChannelStats {
  u16 k_mean[HEAD_DIM];    // in K's own type, so that the tensor cores can subtract it
  float v_mean[HEAD_DIM];  // 0 for a channel that is left uncentred
  float v_scale[HEAD_DIM];
  float v_offset[HEAD_DIM];  // what the epilogue adds back
  float visible_keys;
  float k_scale;  // of every tile, where tiles are gathered
};

// Per key head, each is a [HEAD_DIM][tile_slots] array. The last two are of a whole tile, and use only its first row.
enum TileStat { K_MEAN, V_MEAN, V_HIGHEST, V_NEGATED_LOWEST, VISIBLE_KEYS, V_USUAL_LARGEST, NUM_TILE_STATS };
static_assert(NUM_TILE_STATS * HEAD_DIM * sizeof(float) <= TILE_BYTES_WITHOUT_BIAS,
              "the statistics borrow the tiles' memory");

// SLA's linear branch, already summed over the keys (linear/kv_sums.cu).
struct LinearParams {
  View means;   // [channel][feature]: each feature's mean of V, projected
  View k_sums;  // a float per feature: its sum over the keys
  const float* bias;
  int feature_map;
  int channels;
};

// A block mask's bytes. Only a query mask has mixed tiles.
enum TileKind { TILE_HIDDEN, TILE_VISIBLE, TILE_MIXED };

// A block list says which tiles one query block attends to. It is a count, that many tile indices, and with summaries
// a bit for each key tile that is among them. With a query mask, that word is the first step that reads the mask.
struct Params {
  View q, k, v;
  View out, lse;
  View key_bias;                  // a float per key, in log2 units: at most 0, and -inf if masked
  View block_mask;                // a TileKind per block
  View mask_tiles;                // with a query mask, a MaskTile for each query block and key tile
  View k_summaries, v_summaries;  // each key tile as one token
  View summary_bias;              // that token's bias
  View query_order, key_order;    // an int per position: the token there
  View skipped_heads;             // with GATHERED, a float per head: not 0 for those that are left out
  LinearParams linear;
  Pinned pinned_queries, pinned_keys;
  Sequences queries, keys;

  float* tile_stats;            // [key_heads][NUM_TILE_STATS][HEAD_DIM][tile_slots]
  ChannelStats* channel_stats;  // [batch][key_heads]
  u32* block_lists;             // [batch][heads][query blocks][block_list_words]
  char* tiles;                  // [key_heads][tile_slots][tile_bytes]; a sequence's summary tiles follow its key tiles
  float* v_rounding_error;      // [key_heads][HEAD_DIM][tile_slots]: what rounding took from each tile's sum of V

  int heads, key_heads;
  int row_chunks;  // the caller's head_dim over 8
  int tile_slots;
  int tile_bytes;
  int summary_tiles;     // per sequence
  int kept_tiles;        // per query block: the k of top-k
  int query_block_size;  // the queries that share a block list
  int block_list_words;
  int query_blocks_per_cta;        // of select_topk_blocks
  int mask_block_m, mask_block_n;  // the queries and keys in a block of block_mask
  int causal;
  float scale;
  float least_range;  // of a channel of V, as a share of the usual largest value. Only where K and V are a sample

  DEV int key_head(int head) const { return head / (heads / key_heads); }

  DEV SeqInfo key_seq(int batch) const { return keys.info(batch, BLOCK_N, summary_tiles); }

  DEV ChannelStats& channel_stats_of(int batch, int key_head) const {
    return channel_stats[(i64)batch * key_heads + key_head];
  }

  DEV float* tile_stat(int key_head, int which, int channel = 0) const {
    return tile_stats + (((i64)key_head * NUM_TILE_STATS + which) * HEAD_DIM + channel) * tile_slots;
  }

  DEV float* v_rounding_error_of(int key_head, int channel) const {
    return v_rounding_error + ((i64)key_head * HEAD_DIM + channel) * tile_slots;
  }

  DEV char* tile(int key_head, int slot) const { return tiles + ((i64)key_head * tile_slots + slot) * tile_bytes; }

  DEV int num_query_blocks() const { return ceil_div(queries.tokens, query_block_size); }

  DEV u32* block_list(int batch, int head, int block) const {
    return block_lists + (((i64)batch * heads + head) * num_query_blocks() + block) * block_list_words;
  }

  // The word of a block list at which its bits start.
  DEV int kept_bits_offset() const { return 1 + kept_tiles + summary_tiles; }
};
