// Writes each query block's block list (layout/params.cuh): the top-k key tiles by mean query times mean key, or those
// of the caller's block mask.
#pragma once
#include "layout/params.cuh"

static_assert(SELECT_THREADS % 32 == 0, "SELECT_THREADS must be whole warps");
constexpr int SELECT_WARPS = SELECT_THREADS / 32;

// A warp sums a query block. The sum ranks the key tiles as the mean does.
DEV void sum_queries(const Params& params, int batch, int head, int m_block, float (&sums)[HEAD_DIM][SELECT_WARPS]) {
  constexpr int ROW_STRIDE = 32 / ROW_CHUNKS;
  constexpr int IN_FLIGHT = 16;
  const int lane = threadIdx.x % 32;
  const int first = m_block * params.query_block_size;
  const int rows = min(params.query_block_size, params.queries.tokens - first);
  float lane_sums[8] = {};
  for (int start = 0; start < rows; start += IN_FLIGHT * ROW_STRIDE) {
    const auto row = [&](int r) { return start + r * ROW_STRIDE + lane / ROW_CHUNKS; };
    int tokens[IN_FLIGHT];
    Chunk chunks[IN_FLIGHT];
    UNROLL
    for (int r = 0; r < IN_FLIGHT; r++)
      tokens[r] = token_at(params.query_order, batch, head, first + min(row(r), rows - 1));
    UNROLL
    for (int r = 0; r < IN_FLIGHT; r++) {
      chunks[r] =
          load_chunk(params.q.row(batch, head, tokens[r]), lane % ROW_CHUNKS, row(r) < rows ? params.row_chunks : 0);
    }
    UNROLL
    for (int r = 0; r < IN_FLIGHT; r++) {
      UNROLL
      for (int i = 0; i < 8; i++)
        lane_sums[i] += element(chunks[r], i);
    }
  }
  UNROLL
  for (int i = 0; i < 8; i++) {
    const float sum = warp_reduce<ROW_CHUNKS, 32>(lane_sums[i], Sum());
    if (lane < ROW_CHUNKS) sums[8 * lane + i][threadIdx.x / 32] = params.scale < 0 ? -sum : sum;
  }
}

DEV int count_at_least(const u32* radix_keys, int tiles, u32 threshold) {
  int count = 0;
  for (int tile = threadIdx.x % 32; tile < tiles; tile += 32)
    count += radix_keys[tile] >= threshold;
  return redux_sum(count);
}

// Appends the tiles of the lanes that select theirs, and returns those lanes.
DEV u32 append(u32* list, int& count, bool selected, u32 tile) {
  const u32 lanes = __ballot_sync(FULL_MASK, selected);
  if (selected) list[1 + count + lanes_before(lanes)] = tile;
  count += __popc(lanes);
  return lanes;
}

// Keeps exactly kept_tiles, whatever the scores. Among equal scores the earlier tiles win.
DEV void warp_topk(const Params& params, const u32* radix_keys, int tiles, u32* list) {
  const u32 threshold =
      radix_select(params.kept_tiles, 1u << 31, [&](u32 least) { return count_at_least(radix_keys, tiles, least); });

  int ties_left = params.kept_tiles - (threshold == ~0u ? 0 : count_at_least(radix_keys, tiles, threshold + 1));
  int count = 0;
  const int lane = threadIdx.x % 32;
  for (int word = 0; word < ceil_div(tiles, BLOCK_N) * (BLOCK_N / 32); word++) {
    const int tile = 32 * word + lane;
    const bool above = tile < tiles && radix_keys[tile] > threshold;
    const bool tied = tile < tiles && radix_keys[tile] == threshold;
    const u32 ties = __ballot_sync(FULL_MASK, tied);
    const u32 kept_bits = append(list, count, above || (tied && lanes_before(ties) < ties_left), tile);
    ties_left -= __popc(ties);
    if (lane == 0 && params.summary_tiles) list[params.kept_bits_offset() + word] = kept_bits;
  }

  // Every list ends with all the summary tiles.
  for (int first = 0; first < params.summary_tiles; first += 32)
    append(list, count, first + lane < params.summary_tiles, tiles + first + lane);
  if (lane == 0) list[0] = count;
}

#if HEAD_DIM <= 128
// A CTA serves up to one query block per warp, so that they share the reads of K's means.
KERNEL(SELECT_THREADS, 2)
void select_topk_blocks(const __grid_constant__ Params params) {
  wait_for_earlier_kernels();
  __shared__ __align__(16) float query_sums[HEAD_DIM][SELECT_WARPS];
  extern __shared__ u32 radix_keys[];  // [query_blocks_per_cta][tiles]
  const int m_blocks = params.num_query_blocks();
  const int ctas_per_head = ceil_div(m_blocks, params.query_blocks_per_cta);
  const int head = blockIdx.x % params.heads;
  const int batch = blockIdx.x / params.heads / ctas_per_head;
  const int warp = threadIdx.x / 32;
  const int first_m_block = blockIdx.x / params.heads % ctas_per_head * params.query_blocks_per_cta;
  const int active_warps = min(params.query_blocks_per_cta, m_blocks - first_m_block);
  const int tiles = ceil_div(params.keys.tokens, BLOCK_N);

  if (warp < active_warps) sum_queries(params, batch, head, first_m_block + warp, query_sums);
  __syncthreads();

  // A thread scores a key tile for all the query blocks. Pinned tiles rank first, and wholly masked ones last.
  for (int tile = threadIdx.x; tile < tiles; tile += SELECT_THREADS) {
    const int slot = params.key_seq(batch).first_block + tile;
    const float* k_means = params.tile_stat(params.key_head(head), K_MEAN, 0) + slot;
    const bool visible = params.tile_stat(params.key_head(head), VISIBLE_KEYS)[slot];
    const bool pinned = params.pinned_keys.contains(tile);
    float scores[SELECT_WARPS] = {};
    _Pragma("unroll 16")
    for (int channel = 0; channel < HEAD_DIM; channel++) {
      const float k_mean = __ldg(k_means + (i64)channel * params.tile_slots);
      UNROLL
      for (int w = 0; w < SELECT_WARPS; w++)
        scores[w] = fmaf(query_sums[channel][w], k_mean, scores[w]);
    }
    UNROLL
    for (int w = 0; w < SELECT_WARPS; w++) {
      if (w < active_warps) radix_keys[w * tiles + tile] = pinned ? ~0u : visible ? to_radix_key(scores[w]) : 0;
    }
  }
  __syncthreads();

  if (warp < active_warps) {
    warp_topk(params, radix_keys + warp * tiles, tiles, params.block_list(batch, head, first_m_block + warp));
  }
}
#endif

// A warp per query block. The mask's blocks are whole numbers of query blocks and of tiles. Those that a query mask
// shows in part come last.
KERNEL(SELECT_THREADS)
void select_masked_blocks(const __grid_constant__ Params params) {
  wait_for_earlier_kernels();
  const int m_blocks = params.num_query_blocks();
  const int warp = blockIdx.x * SELECT_WARPS + threadIdx.x / 32;
  const int m_block = warp % m_blocks;
  const int head = warp / m_blocks % params.heads;
  const int batch = warp / m_blocks / params.heads;
  if (batch >= params.queries.count) return;

  const char* mask = params.block_mask.row(batch, head, m_block * params.query_block_size / params.mask_block_m);
  const int keys =
      params.causal ? min(params.keys.tokens, (m_block + 1) * params.query_block_size) : params.keys.tokens;
  u32* list = params.block_list(batch, head, m_block);
  int count = 0;
  const auto append_all = [&](TileKind kind) {
    for (int first = 0; first * BLOCK_N < keys; first += 32) {
      const int tile = first + threadIdx.x % 32;
      append(list, count, tile * BLOCK_N < keys && mask[tile * BLOCK_N / params.mask_block_n] == kind, tile);
    }
  };
  append_all(TILE_VISIBLE);
  if (params.mask_tiles.data) {
    if (threadIdx.x % 32 == 0) list[params.kept_bits_offset()] = count;
    append_all(TILE_MIXED);
  }
  if (threadIdx.x % 32 == 0) list[0] = count;
}
