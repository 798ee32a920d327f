// One call of sparse attention on gathered units, as every kernel sees it. params.py mirrors this file, and
// eager/units.py explains the method.
//
// A unit is 16 keys, and a node is 16 units. Each unit has a fine summary, and each node a coarse one. Summaries are
// packed as keys are, so a head's tiles hold, in units: its keys, up to a whole node; the fine summaries, a unit for
// each node; and the coarse summaries. All have the same scales, so any eight of these units make a tile.
#pragma once
#include "layout/params.cuh"
#include "layout/sketch.cuh"

static_assert(GATHERED, "GATHERED must be 1");
static_assert(BLOCK_N == 128, "BLOCK_N must be 128 where tiles are gathered");
static_assert(QUERY_BLOCK == 128, "QUERY_BLOCK must be 128: two warpgroups");
constexpr int NODE = UNIT * UNIT;

// Each warpgroup's 64 queries have one sample row, which attends to every key.
static_assert(GROUP_ROWS == 64, "GROUP_ROWS must be 64: a warpgroup's");
constexpr int BLOCK_GROUPS = QUERY_BLOCK / GROUP_ROWS;
static_assert(SAMPLE_ROW % 16 == 0 && SAMPLE_ROW < GROUP_ROWS, "SAMPLE_ROW must be a warp's first row");

// A merit is the log of the error that summarising would make, in seven bits. Hidden keys have 0.
static_assert(MERIT_BINS == 128, "MERIT_BINS must be 128: comparing four merits at once needs each byte's top bit");
constexpr int OWN_MERIT = MERIT_BINS - 1;

// An entry of a unit list is the number of a unit of keys. Or it has this bit, the number of a unit of summaries
// from bit 16 on, and below that a bit for each summary that is masked because its parts are in the list.
constexpr u32 SUMMARY_ENTRY = 1u << 31;
constexpr u32 PADDING_ENTRY = SUMMARY_ENTRY | 0xFFFF;
DEV u32 summary_entry(int summary_unit, u32 masked) { return SUMMARY_ENTRY | summary_unit << 16 | masked; }

// A unit list is these two words, and then its entries: the keys first.
enum { LIST_STEPS, LIST_KEY_UNITS, LIST_ENTRIES };

enum Pass {
  SAMPLE_PASS,  // the sample rows, over ranges of the keys
  TRIAL_PASS,   // some of the query blocks, to find the heads that need more exact work
  FULL_PASS,
  DENSE_PASS,  // on the dense kernel, for the heads that sparse attention could not hold to max_error
};

// The host reads the first three when it is asked for them.
struct HeadState {
  float error;
  float share;  // of the routed units, how many are exact
  float difficulty;
  float skips_sparse, skips_dense;
  float is_crowded;  // it then skips both: see crowded_heads.cuh

  DEV bool ends_in(int phase) const {
    return is_crowded ? phase == FULL_PASS : !(phase == DENSE_PASS ? skips_dense : skips_sparse);
  }
};

// A query and its distance from its centroid, as an integer that sorts by the distance.
struct OddRow {
  u64 bits;

  DEV static OddRow of(float distance, int token) { return {(u64)__float_as_uint(distance) << 32 | token}; }
  DEV bool exists() const { return bits; }
  DEV int token() const { return (u32)bits; }
};

// Over one range of a head's keys.
struct ValueRange {
  float highest[HEAD_DIM];
  float lowest[HEAD_DIM];
};

// A key head's loud tokens, in ascending order: see loud_tokens.cuh.
constexpr int LOUD_CAPACITY = 2 * MAX_LOUD_TOKENS;
struct LoudList {
  int count;
  int tokens[LOUD_CAPACITY];
};

// With copies, because K and V may be freed once they are packed.
struct LoudTokens {
  LoudList list;
  float bias[LOUD_CAPACITY];
  Chunk k[LOUD_CAPACITY][ROW_CHUNKS];
  Chunk v[LOUD_CAPACITY][ROW_CHUNKS];
};

struct SparseParams {
  Params base;
  Tokens queries;
  View head_shares;            // a float per head, in place of `share`
  HeadSample* samples;         // [batch][key heads]
  AttentionRow* partial_rows;  // [batch][heads][rows][splits], of the exact rows and then of the sample rows
  AttentionRow* exact_rows;    // [batch][heads][num_exact_rows]: in 16 bits, to measure the error
  AttentionRow* sample_rows;   // [batch][heads][num_sample_rows()]: in 8 bits and in V's scales
  ValueRange* ranges;          // [batch][key heads][exact_splits]
  u32* loudness;               // [batch][key heads][keys]: the bits of a Loudness
  Sketch* sketches;            // [batch][key heads][keys]: only for a shared order that is still to be sorted
  u64* odd_rows;               // [batch][heads][ODD_ROWS]: the bits of an OddRow
  LoudTokens* loud_tokens;     // [batch][key heads]
  float* unit_factors;         // [batch][key heads][units]: log2 of a summary's error for each unit of its weight
  u8* unit_merits;             // [batch][heads][routed_blocks][routed_nodes][UNIT]
  u8* node_merits;             // [batch][heads][routed_blocks][routed_nodes]: the best of their units'
  u64* merit_histograms;       // [batch][heads][of units, of nodes][MERIT_BINS]
  u32* lists;                  // [batch][heads][routed_blocks][list_words]
  float2* sample_errors;       // [batch][heads][groups]: squared error and squared norm; only with max_error
  HeadState* states;           // [batch][heads]
  int* work_counters;          // [ROUNDS + 2]: one for each launch of the attention kernel

  int nodes, routed_nodes;  // of keys. The others are pinned
  int routed_blocks;        // of queries
  int sampled_groups;       // the first ones. Their sample rows are followed by the odd rows
  int num_exact_rows;
  int exact_splits, exact_split_keys;
  int sample_splits, sample_split_tiles;
  int max_block_units;   // the most routed units that one query block may take
  int most_loud_tokens;  // keys, and as many values
  int list_words;
  int trial_stride;
  int shared_order;
  int phase;  // a Pass
  int launch;
  int is_last_round;
  int returns_lse;  // if not, base.lse is scratch space for the heads that have loud tokens
  float share;
  float max_error;  // 0 for none

  DEV int num_heads() const { return base.queries.count * base.heads; }
  DEV int num_groups() const { return routed_blocks * BLOCK_GROUPS; }
  DEV int num_sample_rows() const { return sampled_groups + ODD_ROWS; }
  DEV int key_units() const { return ceil_div(base.keys.tokens, UNIT); }
  DEV int routed_units() const { return min(routed_nodes * UNIT, key_units()); }
  DEV int first_fine_unit() const { return nodes * UNIT; }
  DEV int first_coarse_unit() const { return first_fine_unit() + nodes; }

  // Heads and key heads, counted through the batch.
  DEV i64 head_index(int batch, int head) const { return (i64)batch * base.heads + head; }
  DEV i64 key_head_index(int batch, int key_head) const { return (i64)batch * base.key_heads + key_head; }

  // The visible and the pinned.
  DEV int num_real_queries(int batch, int head) const {
    return queries.num_visible(batch, head) + queries.count - queries.routed;
  }

  // A whole warp asks this.
  template <typename Test>
  DEV bool any_head(Test test) const {
    bool found = false;
    for (int head = threadIdx.x % 32; head < num_heads() && !found; head += 32)
      found = test(states[head]);
    return __any_sync(FULL_MASK, found);
  }

  DEV const AttentionRow& sample_row(i64 head_index, int n) const {
    return sample_rows[head_index * num_sample_rows() + n];
  }

  DEV u32* list(i64 head_index, int m_block) const {
    return lists + (head_index * routed_blocks + m_block) * list_words;
  }

  DEV int unit_of(u32 entry) const {
    return entry < SUMMARY_ENTRY ? entry : first_fine_unit() + (entry >> 16 & 0x7FFF);
  }
};

// The parts of one key head's packed units. Every tile has a bias.
struct PackedUnits {
  char* tiles;

  DEV PackedUnits(const SparseParams& params, int batch, int key_head)
      : tiles(params.base.tile(key_head, params.base.key_seq(batch).first_block)) {}

  DEV char* tile(u32 unit) const { return tiles + (i64)(unit / TILE_UNITS) * TILE_BYTES_WITH_BIAS; }
  DEV char* k(u32 unit) const { return tile(unit) + unit % TILE_UNITS * K_UNIT_BYTES; }
  DEV char* v(u32 unit) const { return tile(unit) + TILE_V_OFFSET + unit % TILE_UNITS * V_UNIT_BYTES; }
  DEV float* bias(u32 unit) const { return (float*)(tile(unit) + TILE_BIAS_OFFSET) + unit % TILE_UNITS * UNIT; }

  // The 16 bytes of one key in one column of core matrices.
  DEV char* k_row(u32 unit, int key, int core) const {
    return k(unit) + key / 8 * KLayout::N_STRIDE + core * CORE_BYTES + key % 8 * 16;
  }
};

struct MergeParams {
  const AttentionRow* partial_rows;  // [rows][splits]
  AttentionRow* merged_rows;
  int rows;
  int splits;
};
