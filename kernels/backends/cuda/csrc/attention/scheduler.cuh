// Maps an index to a block of BLOCK_M queries of one head, and lists the key tiles that it attends to.
// Only a kernel with HAS_MASK takes masks, summaries and mixed lengths.
#pragma once
#include "layout/params.cuh"

static_assert(BLOCK_M == 64 || BLOCK_M == 128 || BLOCK_M == 192, "BLOCK_M must be 64, 128 or 192");
static_assert(HAS_MASK || ONES_IN_TILE, "HAS_MASK must be set unless the tile's ones hide its padding");
static_assert(!QUERY_MASK || (HAS_MASK && BLOCK_M == MASK_BLOCK_M), "QUERY_MASK needs HAS_MASK and a BLOCK_M of 128");

constexpr int TILE_BYTES = HAS_MASK ? TILE_BYTES_WITH_BIAS : TILE_BYTES_WITHOUT_BIAS;
// Units are packed with a bias, whether or not this kernel reads it.
constexpr int TILE_STRIDE = GATHERED ? TILE_BYTES_WITH_BIAS : TILE_BYTES;
// Block lists, and what only sparse calls have, are for blocks of 64 or 128 queries.
constexpr bool SUPPORTS_SPARSE = BLOCK_M <= 128;

// This lane holds the rows lane_row() and lane_row() + 8 of the query block.
DEV int lane_row() {
  const u32 thread = opaque(threadIdx.x);
  return thread / 32 * 16 + thread % 32 / 4;
}

// The key tiles of a block of queries, in the order that they are taken.
struct KeyBlockList {
  const u32* list;  // null for every tile in turn
  int num_steps;
  int first_masked;  // a tile, or with QUERY_MASK a step

  // May be read ahead, past the last step.
  DEV u32 n_block(int step) const { return list && step < num_steps ? __ldg(list + 1 + step) : step; }

  DEV bool needs_mask(const Params& params, int step, u32 n_block) const {
    // Without a list, the diagonal lies in the last tiles, and `first_masked` needs no register.
    if (!SUPPORTS_SPARSE) return params.causal && step + ceil_div(BLOCK_M, BLOCK_N) >= num_steps;
    return (QUERY_MASK ? step : n_block) >= first_masked;
  }
};

// Query blocks vary fastest, so the blocks that run together share one head's tiles in the L2 cache.
// They run backwards, so that under a causal mask the longest start first.
struct WorkTile {
  static constexpr bool MAY_HAVE_LINEAR = SUPPORTS_SPARSE && HEAD_DIM <= 128 && !QUERY_MASK;
  int head;
  int m_block;
  SeqInfo queries, keys;

  // Lets the compiler drop the code for mixed lengths from a kernel that does not take them.
  DEV static Sequences specialised(const Sequences& all) {
    return {HAS_MASK ? all.cu_seqlens : nullptr, all.count, all.tokens};
  }

  DEV static int count(const Params& params) { return specialised(params.queries).num_blocks(BLOCK_M) * params.heads; }

  // A pinned block takes every tile, so those of all heads start before any other.
  DEV static int pinned_first(const Params& params, int index) {
    const Pinned& pinned = params.pinned_queries;
    const int blocks = ceil_div(params.queries.tokens, BLOCK_M);
    const int all_pinned = pinned.num_blocks * params.queries.count * params.heads;
    const bool is_pinned = index < all_pinned;
    const int per_head = is_pinned ? pinned.num_blocks : blocks - pinned.num_blocks;
    const int n = is_pinned ? index : index - all_pinned;
    return n / per_head * blocks + blocks - 1 - (is_pinned ? pinned.nth(n % per_head) : pinned.nth_free(n % per_head));
  }

  DEV WorkTile(const Params& params, int index) {
    if (SUPPORTS_SPARSE && params.pinned_queries.num_blocks) index = pinned_first(params, index);
    const int blocks = specialised(params.queries).num_blocks(BLOCK_M);
    const int block = blocks - 1 - index % blocks;
    const int batch = specialised(params.queries).batch_of(block, BLOCK_M);
    queries = specialised(params.queries).info(batch, BLOCK_M);
    keys = specialised(params.keys).info(batch, BLOCK_N, params.summary_tiles);
    head = index / blocks;
    m_block = block - queries.first_block;
  }

  DEV bool is_empty(const Params& params) const {
    if (GATHERED) return __ldg((const float*)params.skipped_heads.row(queries.batch, head, 0));
    return HAS_MASK && (m_block < 0 || m_block * BLOCK_M >= queries.length);
  }

  DEV const char* kv_tiles(const Params& params) const { return params.tile(params.key_head(head), keys.first_block); }

  // The same, as an index among all tiles.
  DEV u32 first_tile(const Params& params) const {
    return params.key_head(head) * params.tile_slots + keys.first_block;
  }

  // Rows past the end of the sequence repeat its last query.
  DEV int token(const Params& params, int row) const {
    const int position = queries.start + min(m_block * BLOCK_M + row, queries.length - 1);
    return SUPPORTS_SPARSE ? token_at(params.query_order, queries.batch, head, position) : position;
  }

  DEV const char* q_row(const Params& params, int row) const {
    return params.q.row(queries.batch, head, token(params, row));
  }

  DEV KeyBlockList key_blocks(const Params& params) const {
    const int key_tiles = ceil_div(keys.length, BLOCK_N);
    const bool causal = HAS_MASK && params.causal;
    const int first_masked_tile = causal ? m_block * BLOCK_M / BLOCK_N : key_tiles;
    if (SUPPORTS_SPARSE && params.block_lists && !params.pinned_queries.contains(m_block)) {
      const u32* list = params.block_list(queries.batch, head, m_block);
      return {list, (int)__ldg(list), QUERY_MASK ? (int)__ldg(list + params.kept_bits_offset()) : first_masked_tile};
    }
    return {nullptr, causal ? min(key_tiles, ceil_div((m_block + 1) * BLOCK_M, BLOCK_N)) : key_tiles,
            first_masked_tile};
  }
};
