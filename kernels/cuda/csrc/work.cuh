// What both attention kernels do around their products: find a block of ROWS queries and its key tiles,
// quantise the queries, and write the results. Only a GENERAL kernel takes masks, summaries and mixed lengths.
#pragma once
#include "job.cuh"
#include "linear_queries.cuh"
#include "rotate.cuh"
#include "softmax.cuh"

constexpr int TILE_BYTES = GENERAL ? GENERAL_TILE_BYTES : TILE_BIAS;
// Routes, and what only sparse calls have, are for blocks of 64 or 128 queries.
constexpr bool ROUTABLE = ROWS <= 128;

// The queries of the two rows that this lane holds are lane_row() and lane_row() + 8.
DEV int lane_row() {
  const u32 thread = afresh(threadIdx.x);
  return thread / 32 * 16 + thread % 32 / 4;
}

DEV Header load_header(u32 tile) {
  const float2 first = load_shared_pair(tile + TILE_HEADER), second = load_shared_pair(tile + TILE_HEADER + 8);
  return {first.x, first.y, second.x, second.y};
}

// The key tiles of a block of queries, in the order that they are taken.
struct Path {
  const u32* route;
  int steps, first_masked_tile;
  // May be read ahead, past the last step.
  DEV u32 entry(int step) const { return route && step < steps ? __ldg(route + 1 + step) : step; }
  DEV bool is_masked(u32 entry) const { return entry >= first_masked_tile; }
};

// Query blocks vary fastest, so the blocks that run together share one head's tiles in the L2 cache.
// They run backwards, so that under a causal mask the longest start first.
struct Work {
  int head, block;
  Span queries, keys;

  DEV static Sequences known(const Sequences& all) { return {GENERAL ? all.starts : nullptr, all.count, all.tokens}; }
  DEV static int count(const Job& job) { return known(job.queries).units(ROWS) * job.heads; }

  // A pinned block takes every tile, so those of all heads start before any other.
  DEV static int pinned_first(const Job& job, int index) {
    const Pinned& pinned = job.pinned_queries;
    const int blocks = ceil_div(job.queries.tokens, ROWS), all_pinned = pinned.total * job.queries.count * job.heads;
    const bool is_pinned = index < all_pinned;
    const int each = is_pinned ? pinned.total : blocks - pinned.total, number = is_pinned ? index : index - all_pinned;
    return number / each * blocks + blocks - 1 - (is_pinned ? pinned.nth(number % each) : pinned.nth_free(number % each));
  }

  DEV Work(const Job& job, int index) {
    if (ROUTABLE && job.pinned_queries.total) index = pinned_first(job, index);
    const int units = known(job.queries).units(ROWS), unit = units - 1 - index % units;
    const int batch = known(job.queries).batch_of(unit, ROWS);
    queries = known(job.queries).span(batch, ROWS), keys = known(job.keys).span(batch, TILE_KEYS, job.summary_tiles);
    head = index / units, block = unit - queries.first_unit;
  }
  DEV bool is_empty() const { return GENERAL && (block < 0 || block * ROWS >= queries.length); }
  DEV const char* tiles(const Job& job) const { return job.tile(job.key_head(head), keys.first_unit); }
  DEV int token(const Job& job, int row) const {
    const int position = queries.start + min(block * ROWS + row, queries.length - 1);
    return ROUTABLE ? token_at(job.query_order, queries.batch, head, position) : position;
  }
  DEV const char* query(const Job& job, int row) const { return job.q.row(queries.batch, head, token(job, row)); }

  DEV Path path(const Job& job) const {
    const int key_tiles = ceil_div(keys.length, TILE_KEYS);
    const bool causal = GENERAL && job.causal;
    const int first_masked_tile = causal ? block * ROWS / TILE_KEYS : key_tiles;
    if (ROUTABLE && job.routes && !job.pinned_queries.contains(block)) {
      const u32* route = job.route(queries.batch, head, block);
      return {route, (int)__ldg(route), first_masked_tile};
    }
    return {nullptr, causal ? min(key_tiles, ceil_div((block + 1) * ROWS, TILE_KEYS)) : key_tiles, first_masked_tile};
  }

  DEV Hidden hidden(const Job& job, int tile) const {
    const int summary = tile - ceil_div(keys.length, TILE_KEYS);
    Hidden hidden;
    // A summary stands only for the key tiles that were skipped.
    UNROLL for (int i = 0; i < TILE_KEYS / 32; i++)
      hidden.bits[i] = !ROUTABLE || summary < 0 ? 0 : __ldg(job.route(queries.batch, head, block) + job.route_bits() + TILE_KEYS / 32 * summary + i);
    UNROLL for (int r = 0; r < 2; r++) hidden.from[r] = job.causal ? block * ROWS + lane_row() + 8 * r + 1 - tile * TILE_KEYS : TILE_KEYS;
    return hidden;
  }

  // Rounds the lane's rows of Q to INT8 operands, negated: the best key then has the lowest score, and any other
  // key's distance from it is one addition. Returns each row's octaves per unit of score, but for K's step.
  DEV float2 quantise_queries(const Job& job, u32 (&operands)[HEAD_DIM / 8]) const {
    LaneRow rows[2];
    UNROLL for (int r = 0; r < 2; r++) rows[r] = load_lane_row(query(job, lane_row() + 8 * r), job.row_chunks);
    float x[2][LANE_CHANNELS], step[2];
    rotate(x, rows);
    UNROLL for (int r = 0; r < 2; r++) {
      step[r] = across_lanes<1, 4>(int8_step(x[r]), Max());
      const float inverse = __fdividef(job.scale < 0 ? 1.f : -1.f, step[r]);
      UNROLL for (int i = 0; i < HEAD_DIM / 16; i++) operands[2 * i + r] = round_to_int8(x[r] + 4 * i, inverse);
    }
    const float octaves = fabsf(job.scale) * (LOG2_E / HEAD_DIM);
    return {step[0] * octaves, step[1] * octaves};
  }

  // What centring K took from every score of a row.
  DEV float centre_score(const Job& job, const Channels& channels, int row) const {
    const LaneRow q = load_lane_row(query(job, row), job.row_chunks);
    const LaneRow centre = load_lane_row((const char*)channels.k_centre, ROW_CHUNKS);
    float score = 0;
    UNROLL for (int i = 0; i < LANE_CHANNELS; i++) score = fmaf(element(q.chunk[i / 8], i % 8), element(centre.chunk[i / 8], i % 8), score);
    return across_lanes<1, 4>(score, Sum()) * job.scale;
  }

  // Undoes V's quantisation and writes the rows that exist. pack_values chose this order of channels.
  DEV void finish(const Job& job, const Softmax& softmax) const {
    const Channels& channels = job.channels_of(queries.batch, job.key_head(head));
    const int row = lane_row(), tokens[2] = {token(job, row), token(job, row + 8)}, rows_left = queries.length - block * ROWS - row;
    const float own_total = softmax.row_total(), own_octaves = softmax.level + (log2_fast(own_total) - TOP_OCTAVES);
    const float total[2] = {Softmax::of_row(own_total, 0), Softmax::of_row(own_total, 1)};
    const bool has_linear = ROUTABLE && job.linear.bias;
    LinearQueries linear;
    if (has_linear)
      UNROLL for (int r = 0; r < 2; r++)
        linear.weigh(job.linear, queries.batch, job.key_head(head), r, load_lane_row(query(job, row + 8 * r), job.row_chunks));
    UNROLL for (int i = 0; i < LANE_CHUNKS; i++) {
      const int chunk = 4 * i + afresh(threadIdx.x) % 4;
      float scale[8], offset[8], x[2][8];
      UNROLL for (int half = 0; half < 2; half++) {
        *(float4*)(scale + 4 * half) = __ldg((const float4*)channels.v_scale + 2 * chunk + half);
        *(float4*)(offset + 4 * half) = __ldg((const float4*)channels.v_offset + 2 * chunk + half);
      }
      UNROLL for (int r = 0; r < 2; r++) {
        const float inverse = __fdividef(1.f, total[r]);
        UNROLL for (int j = 0; j < 8; j++) x[r][j] = fmaf(softmax.output[4 * (i / 2 * 8 + j) + 2 * r + i % 2] * inverse, scale[j], offset[j]);
      }
      if (has_linear) linear.add(x, job.linear, queries.batch, job.key_head(head), i);
      UNROLL for (int r = 0; r < 2; r++) {
        const uint4 packed = {narrow(x[r][0], x[r][1]), narrow(x[r][2], x[r][3]), narrow(x[r][4], x[r][5]), narrow(x[r][6], x[r][7])};
        if (8 * r < rows_left && chunk < job.row_chunks)
          ((uint4*)job.out.row(queries.batch, head, tokens[r]))[chunk] = GENERAL && total[r] == 0 ? uint4{} : packed;
      }
    }
    _Pragma("unroll 1") for (int r = 0; r < 2 && job.lse.data; r++) {
      const float lse = fmaf(Softmax::of_row(own_octaves, r), 1 / LOG2_E, centre_score(job, channels, row + 8 * r));
      if (8 * r < rows_left && threadIdx.x % 4 == 0) *(float*)job.lse.row(queries.batch, head, r ? tokens[1] : tokens[0]) = lse;
    }
  }
};
