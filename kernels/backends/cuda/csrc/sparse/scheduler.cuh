// Maps an index to a block of queries of one head, and lists the units that it attends to.
#pragma once
#include "attention/mask.cuh"
#include "sparse/params.cuh"

static_assert(BLOCK_M == QUERY_BLOCK, "BLOCK_M must be QUERY_BLOCK where tiles are gathered");

// Every unit has the head's scales, and K's is folded into Q's.
DEV TileHeader gathered_header() { return {1, 0, 1, 0}; }

// The loaders write every mask into the tile's bias.
DEV TileMask only_the_bias() { return {{}, {2 * BLOCK_N, 2 * BLOCK_N}}; }

struct SparseTile {
  int batch, head;
  int m_block;  // in the sample pass, a block of sample rows
  int split;    // in the sample pass, the range of the keys

  DEV static int routed_per_head(const SparseParams& params) {
    if (params.phase == SAMPLE_PASS) return ceil_div(params.num_sample_rows(), BLOCK_M) * params.sample_splits;
    return params.phase == TRIAL_PASS ? ceil_div(params.routed_blocks, params.trial_stride) : params.routed_blocks;
  }

  DEV static int pinned_per_head(const SparseParams& params) {
    return params.phase == FULL_PASS ? ceil_div(params.queries.count, BLOCK_M) - params.routed_blocks : 0;
  }

  DEV static int count(const SparseParams& params) {
    return params.num_heads() * (routed_per_head(params) + pinned_per_head(params));
  }

  // A pinned block takes every key, so those of all heads start before any other. After them query blocks vary
  // fastest, so the blocks that run together share one head's units in the L2 cache.
  DEV static SparseTile at(const SparseParams& params, int index) {
    const int all_pinned = params.num_heads() * pinned_per_head(params);
    const bool is_pinned = index < all_pinned;
    const int per_head = is_pinned ? pinned_per_head(params) : routed_per_head(params);
    const int n = is_pinned ? index : index - all_pinned;
    SparseTile tile = {n / per_head / params.base.heads, n / per_head % params.base.heads, n % per_head, 0};
    if (is_pinned) tile.m_block += params.routed_blocks;
    if (params.phase == TRIAL_PASS) tile.m_block *= params.trial_stride;
    if (params.phase == SAMPLE_PASS) {
      tile.split = tile.m_block % params.sample_splits;
      tile.m_block /= params.sample_splits;
    }
    return tile;
  }

  DEV i64 head_index(const SparseParams& params) const { return params.head_index(batch, head); }
  DEV bool is_skipped(const SparseParams& params) const { return params.states[head_index(params)].skips_sparse; }
  DEV bool is_routed(const SparseParams& params) const {
    return params.phase != SAMPLE_PASS && m_block < params.routed_blocks;
  }

  DEV float k_scale(const SparseParams& params) const {
    return params.base.channel_stats_of(batch, params.base.key_head(head)).k_scale;
  }

  // Rows past the end of the sequence repeat its last query.
  DEV int token(const SparseParams& params, int row) const {
    const int n = m_block * BLOCK_M + row;
    if (params.phase == SAMPLE_PASS && n >= params.sampled_groups) {
      const int slot = min(n - params.sampled_groups, ODD_ROWS - 1);
      return OddRow{params.odd_rows[head_index(params) * ODD_ROWS + slot]}.token();
    }
    const int position = params.phase == SAMPLE_PASS ? n * GROUP_ROWS + SAMPLE_ROW : n;
    return token_at(params.base.query_order, batch, head, min(position, params.queries.count - 1));
  }
};

// A routed block's list, or a range of all the units of keys.
struct UnitList {
  const u32* entries = nullptr;
  int first_unit = 0;
  int key_units;
  int num_steps;
  int first_biased_step;  // the tiles before it hold only keys, none of which is masked

  DEV UnitList(const SparseParams& params, const SparseTile& tile) {
    key_units = params.key_units();
    if (params.phase == SAMPLE_PASS) {
      first_unit = tile.split * params.sample_split_tiles * TILE_UNITS;
      key_units = min(key_units - first_unit, params.sample_split_tiles * TILE_UNITS);
    }
    num_steps = ceil_div(key_units, TILE_UNITS);
    if (tile.is_routed(params)) {
      const u32* list = params.list(tile.head_index(params), tile.m_block);
      entries = list + LIST_ENTRIES;
      num_steps = __ldg(list + LIST_STEPS);
      key_units = __ldg(list + LIST_KEY_UNITS);
    }
    // Only the tile's ones make the padding of the last unit harmless without a bias.
    const bool may_end_padded = !ONES_IN_TILE && params.base.keys.tokens % UNIT;
    first_biased_step = params.base.key_bias.data ? 0 : max(key_units - may_end_padded, 0) / TILE_UNITS;
  }

  // May be read ahead, past the last step.
  DEV u32 entry(int step, int slot) const {
    const int n = step * TILE_UNITS + slot;
    if (entries) return step < num_steps ? __ldg(entries + n) : PADDING_ENTRY;
    return n < key_units ? first_unit + n : PADDING_ENTRY;
  }
};

DEV bool is_masked(u32 entry, int key) { return entry >= SUMMARY_ENTRY && entry >> key & 1; }

// A lane's two rows of a block, as load_q.cuh and epilogue.cuh take them.
struct LaneRows {
  static constexpr bool MAY_HAVE_LINEAR = false;
  SeqInfo queries;
  int head;
  int m_block;
  int tokens[2];

  DEV LaneRows(const SparseParams& params, const SparseTile& tile, int upper_token, int lower_token)
      : queries{tile.batch, 0, params.queries.count, 0},
        head(tile.head),
        m_block(tile.m_block),
        tokens{upper_token, lower_token} {}

  DEV int token(const Params&, int row) const { return row & 8 ? tokens[1] : tokens[0]; }
  DEV const char* q_row(const Params& params, int row) const {
    return params.q.row(queries.batch, head, token(params, row));
  }
};
