// Chooses each query block's key tiles: the top-k by mean query times mean key, as a bit mask.
// A block serves up to eight query blocks, one per warp, so that they share the reads of K's means.
#pragma once
#include "measure.cuh"

// The sum of a query block: its ranking of the key tiles is the mean's.
DEV void sum_queries(const Job& job, int batch, int head, int block, float (&sums)[HEAD_DIM][PREPARE_WARPS]) {
  constexpr int ROWS_AT_ONCE = 32 / ROW_CHUNKS, IN_FLIGHT = 16;
  const int lane = threadIdx.x % 32, rows = min(BLOCK_QUERIES, job.queries - block * BLOCK_QUERIES);
  const char* first = job.q.row(batch, head, block * BLOCK_QUERIES);
  float total[8] = {};
  for (int start = lane / ROW_CHUNKS; start < BLOCK_QUERIES; start += IN_FLIGHT * ROWS_AT_ONCE) {
    Chunk chunks[IN_FLIGHT] = {};
    UNROLL for (int r = 0; r < IN_FLIGHT; r++) {
      const int row = start + r * ROWS_AT_ONCE;
      if (row < rows) chunks[r] = load_chunk(first + row * job.q.token_bytes, lane % ROW_CHUNKS);
    }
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

// Sets exactly `kept` bits, whatever the scores: the attention kernel waits for that many tiles.
// Among equal scores the earlier tiles win.
DEV void keep_best(const u32* ranks, int tiles, int kept, u32* route, int words) {
  u32 threshold = 0;
  for (u32 bit = 0x80000000; bit; bit /= 2)
    if (count_from(ranks, tiles, threshold | bit) >= kept) threshold |= bit;
  int ties_left = kept - (threshold == ~0u ? 0 : count_from(ranks, tiles, threshold + 1));
  const int lane = threadIdx.x % 32;
  for (int word = 0; word < words; word++) {
    const int tile = 32 * word + lane;
    const bool above = tile < tiles && ranks[tile] > threshold, tied = tile < tiles && ranks[tile] == threshold;
    const u32 ties = __ballot_sync(WHOLE_WARP, tied);
    const u32 bits = __ballot_sync(WHOLE_WARP, above || (tied && __popc(ties & ((1u << lane) - 1)) < ties_left));
    ties_left -= __popc(ties);
    if (lane == 0) route[word] = bits;
  }
}

extern "C" __global__ __launch_bounds__(PREPARE_THREADS, 2) void choose_routes(const __grid_constant__ Job job) {
  __shared__ __align__(16) float query_sums[HEAD_DIM][PREPARE_WARPS];
  extern __shared__ u32 ranks[];  // [blocks_per_router][key_tiles]
  const int blocks = (job.queries + BLOCK_QUERIES - 1) / BLOCK_QUERIES;
  const int routers = (blocks + job.blocks_per_router - 1) / job.blocks_per_router;
  const int head = blockIdx.x % job.heads, batch = blockIdx.x / job.heads / routers, warp = threadIdx.x / 32;
  const int first_block = blockIdx.x / job.heads % routers * job.blocks_per_router;
  const int served = min(job.blocks_per_router, blocks - first_block);

  if (warp < served) sum_queries(job, batch, head, first_block + warp, query_sums);
  __syncthreads();

  const i64 slot = job.key_slot(batch, job.key_head(head));
  const float* k_means = job.statistic(slot, K_MEAN, 0);
  for (int tile = threadIdx.x; tile < job.key_tiles; tile += PREPARE_THREADS) {
    float scores[PREPARE_WARPS] = {};
    _Pragma("unroll 16") for (int channel = 0; channel < HEAD_DIM; channel++) {
      const float k_mean = __ldg(k_means + channel * job.key_tiles + tile);
      UNROLL for (int w = 0; w < PREPARE_WARPS; w++) scores[w] = fmaf(query_sums[channel][w], k_mean, scores[w]);
    }
    UNROLL for (int w = 0; w < PREPARE_WARPS; w++)
      if (w < served) ranks[w * job.key_tiles + tile] = rank_of(scores[w]);
  }
  __syncthreads();

  if (warp < served)
    keep_best(ranks + warp * job.key_tiles, job.key_tiles, job.kept_tiles, job.route(batch, head, first_block + warp), job.route_words);
}
