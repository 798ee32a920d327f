// One attention call as every kernel sees it, and the layout of its scratch space. job.py mirrors this file.
#pragma once
#include "common.cuh"

constexpr int TILE_KEYS = 128;
constexpr int BLOCK_QUERIES = 128;  // the queries that share one route

// A packed tile is what the tensor cores read, byte for byte, so one bulk copy loads it.
// K and V are stored as cores of 8 rows x 16 bytes, in row-major order of cores.
constexpr int CORE_BYTES = 128;
constexpr int TILE_V = TILE_KEYS * HEAD_DIM;                  // K comes first: INT8, a row per key. V: FP8, a row per channel
constexpr int TILE_COUNTS = TILE_V + HEAD_DIM * TILE_KEYS;    // eight more rows of V: 1 for a key, 0 for padding
constexpr int TILE_K_SCALE = TILE_COUNTS + 8 * TILE_KEYS;     // one float
constexpr int TILE_BYTES = TILE_K_SCALE + CORE_BYTES;

// The largest FP8 weight, as its byte, and the largest FP8 value. In fp16, 224 x 2.25 x 128 keys just fits.
constexpr u32 TOP_WEIGHT_BYTE = HALF_ACCUMULATOR ? 118 : 126;
constexpr float TOP_VALUE = HALF_ACCUMULATOR ? 2.25f : 448.f;

struct View {
  char* data;
  i64 batch_bytes, head_bytes, token_bytes;
  DEV char* row(int batch, int head, int token) const {
    return data + batch * batch_bytes + head * head_bytes + token * token_bytes;
  }
};

// Per key head. K's centre is held in K's own type, so that the tensor cores can subtract it.
struct Channels {
  u16 k_centre[HEAD_DIM];
  float v_centre[HEAD_DIM], v_scale[HEAD_DIM], v_offset[HEAD_DIM];
};

// Per key head, each of these is a [HEAD_DIM][key_tiles] array.
enum Statistic { K_MEAN, V_MEAN, V_HIGHEST, V_NEGATED_LOWEST, STATISTICS };
static_assert(STATISTICS * HEAD_DIM * sizeof(float) <= TILE_BYTES, "the statistics borrow the tiles' memory");

struct Job {
  View q, k, v, out;
  View k_summaries, v_summaries;  // each key tile's mean, as one token
  float* statistics;
  Channels* channels;
  u32* routes;      // [batch][heads][query blocks][route_words]: one bit per key tile that is kept
  char* tiles;      // [batch][key_heads][key_tiles + summary_tiles][TILE_BYTES]
  float* residues;  // [batch][key_heads][HEAD_DIM][key_tiles]: what rounding took from each tile's sum of V
  int batch, heads, key_heads, queries, keys;
  int key_tiles, summary_tiles, kept_tiles;
  int route_words, blocks_per_router;
  float scale;

  DEV int key_head(int head) const { return head / (heads / key_heads); }
  DEV int keys_in(int tile) const { return min(TILE_KEYS, keys - tile * TILE_KEYS); }
  DEV i64 key_slot(int batch, int key_head) const { return (i64)batch * key_heads + key_head; }
  DEV float* statistic(i64 slot, int which, int channel) const {
    return statistics + ((slot * STATISTICS + which) * HEAD_DIM + channel) * key_tiles;
  }
  DEV float* residue(i64 slot, int channel) const { return residues + (slot * HEAD_DIM + channel) * key_tiles; }
  DEV char* tile(i64 slot, int index) const { return tiles + (slot * (key_tiles + summary_tiles) + index) * TILE_BYTES; }
  DEV u32* route(int batch, int head, int block) const {
    const int blocks = (queries + BLOCK_QUERIES - 1) / BLOCK_QUERIES;
    return routes + (((i64)batch * heads + head) * blocks + block) * route_words;
  }
};

// A thread block's share of K or V. Heads vary fastest, as they do in most models' memory.
struct TileIndex {
  int batch, head, tile;
  DEV TileIndex(const Job& job, int index, int tiles)
      : batch(index / job.key_heads / tiles), head(index % job.key_heads), tile(index / job.key_heads % tiles) {}
};
