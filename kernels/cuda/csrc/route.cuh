// Writes each query block's route (job.cuh): the top-k key tiles by mean query times mean key, or the caller's own.
#pragma once
#include "job.cuh"

constexpr int ROUTER_THREADS = 256, ROUTER_WARPS = ROUTER_THREADS / 32;

// The sum of a query block: its ranking of the key tiles is the mean's.
DEV void sum_queries(const Job& job, int batch, int head, int block, float (&sums)[HEAD_DIM][ROUTER_WARPS]) {
  constexpr int ROWS_AT_ONCE = 32 / ROW_CHUNKS, IN_FLIGHT = 16;
  const int lane = threadIdx.x % 32, first = block * job.route_queries, rows = min(job.route_queries, job.queries.tokens - first);
  float total[8] = {};
  for (int start = 0; start < rows; start += IN_FLIGHT * ROWS_AT_ONCE) {
    const auto row = [&](int r) { return start + r * ROWS_AT_ONCE + lane / ROW_CHUNKS; };
    int tokens[IN_FLIGHT];
    Chunk chunks[IN_FLIGHT];
    UNROLL for (int r = 0; r < IN_FLIGHT; r++) tokens[r] = token_at(job.query_order, batch, head, first + min(row(r), rows - 1));
    UNROLL for (int r = 0; r < IN_FLIGHT; r++)
      chunks[r] = load_chunk(job.q.row(batch, head, tokens[r]), lane % ROW_CHUNKS, row(r) < rows ? job.row_chunks : 0);
    UNROLL for (int r = 0; r < IN_FLIGHT; r++)
      UNROLL for (int i = 0; i < 8; i++) total[i] += element(chunks[r], i);
  }
  UNROLL for (int i = 0; i < 8; i++) {
    const float sum = across_lanes<ROW_CHUNKS, 32>(total[i], Sum());
    if (lane < ROW_CHUNKS) sums[8 * lane + i][threadIdx.x / 32] = job.scale < 0 ? -sum : sum;
  }
}

// Unsigned integers that sort as the floats do.
DEV u32 rank_of(float score) {
  const u32 bits = __float_as_uint(score + 0.f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEV int count_from(const u32* ranks, int tiles, u32 lowest) {
  int count = 0;
  for (int tile = threadIdx.x % 32; tile < tiles; tile += 32) count += ranks[tile] >= lowest;
  return __reduce_add_sync(WHOLE_WARP, count);
}

// Appends the entries of the lanes that have one, and returns those lanes.
DEV u32 append(u32* route, int& count, bool has_entry, u32 entry) {
  const u32 lanes = __ballot_sync(WHOLE_WARP, has_entry);
  if (has_entry) route[1 + count + __popc(lanes & ((1u << threadIdx.x % 32) - 1))] = entry;
  count += __popc(lanes);
  return lanes;
}

// Keeps exactly kept_tiles, whatever the scores. Among equal scores the earlier tiles win.
DEV void keep_best(const Job& job, const u32* ranks, int tiles, u32* route) {
  u32 threshold = 0;
  for (u32 bit = 0x80000000; bit; bit /= 2)
    if (count_from(ranks, tiles, threshold | bit) >= job.kept_tiles) threshold |= bit;
  int ties_left = job.kept_tiles - (threshold == ~0u ? 0 : count_from(ranks, tiles, threshold + 1)), count = 0;
  const int lane = threadIdx.x % 32;
  for (int word = 0; word < ceil_div(tiles, TILE_KEYS) * (TILE_KEYS / 32); word++) {
    const int tile = 32 * word + lane;
    const bool above = tile < tiles && ranks[tile] > threshold, tied = tile < tiles && ranks[tile] == threshold;
    const u32 ties = __ballot_sync(WHOLE_WARP, tied);
    const u32 bits = append(route, count, above || (tied && __popc(ties & ((1u << lane) - 1)) < ties_left), tile);
    ties_left -= __popc(ties);
    if (lane == 0 && job.summary_tiles) route[job.route_bits() + word] = bits;
  }
  for (int first = 0; first < job.summary_tiles; first += 32)
    append(route, count, first + lane < job.summary_tiles, tiles + first + lane);
  if (lane == 0) route[0] = count;
}

// A block serves up to eight query blocks, one per warp, so that they share the reads of K's means.
extern "C" __global__ __launch_bounds__(ROUTER_THREADS, 2) void choose_routes(const __grid_constant__ Job job) {
  __shared__ __align__(16) float query_sums[HEAD_DIM][ROUTER_WARPS];
  extern __shared__ u32 ranks[];  // [blocks_per_router][tiles]
  const int blocks = job.routes_per_head(), routers = ceil_div(blocks, job.blocks_per_router);
  const int head = blockIdx.x % job.heads, batch = blockIdx.x / job.heads / routers, warp = threadIdx.x / 32;
  const int first_block = blockIdx.x / job.heads % routers * job.blocks_per_router;
  const int served = min(job.blocks_per_router, blocks - first_block), tiles = ceil_div(job.keys.tokens, TILE_KEYS);

  if (warp < served) sum_queries(job, batch, head, first_block + warp, query_sums);
  __syncthreads();

  for (int tile = threadIdx.x; tile < tiles; tile += ROUTER_THREADS) {
    const int slot = job.key_span(batch).first_unit + tile;
    const float* k_means = job.statistic(job.key_head(head), K_MEAN, 0) + slot;
    const bool visible = job.statistic(job.key_head(head), VISIBLE_KEYS, 0)[slot], pinned = job.pinned_keys.contains(tile);
    float scores[ROUTER_WARPS] = {};
    _Pragma("unroll 16") for (int channel = 0; channel < HEAD_DIM; channel++) {
      const float k_mean = __ldg(k_means + (i64)channel * job.tile_slots);
      UNROLL for (int w = 0; w < ROUTER_WARPS; w++) scores[w] = fmaf(query_sums[channel][w], k_mean, scores[w]);
    }
    UNROLL for (int w = 0; w < ROUTER_WARPS; w++)
      if (w < served) ranks[w * tiles + tile] = pinned ? ~0u : visible ? rank_of(scores[w]) : 0;
  }
  __syncthreads();

  if (warp < served) keep_best(job, ranks + warp * tiles, tiles, job.route(batch, head, first_block + warp));
}

// A warp per query block. The mask's blocks are whole numbers of query blocks and of tiles.
extern "C" __global__ __launch_bounds__(ROUTER_THREADS) void follow_block_mask(const __grid_constant__ Job job) {
  const int blocks = job.routes_per_head(), warp = blockIdx.x * ROUTER_WARPS + threadIdx.x / 32;
  const int block = warp % blocks, head = warp / blocks % job.heads, batch = warp / blocks / job.heads;
  if (batch >= job.queries.count) return;
  const char* mask = job.block_mask.row(batch, head, block * job.route_queries / job.mask_queries);
  const int keys = job.causal ? min(job.keys.tokens, (block + 1) * job.route_queries) : job.keys.tokens;
  u32* route = job.route(batch, head, block);
  int count = 0;
  for (int first = 0; first * TILE_KEYS < keys; first += 32) {
    const int tile = first + threadIdx.x % 32;
    append(route, count, tile * TILE_KEYS < keys && mask[tile * TILE_KEYS / job.mask_keys], tile);
  }
  if (threadIdx.x % 32 == 0) route[0] = count;
}
