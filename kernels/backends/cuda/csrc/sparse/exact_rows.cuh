// Attention in 16 bits for a few queries of each head, against which the call's error is measured. It is bound by
// reading K and V, so it also measures and sketches them. A CTA takes EXACT_ROWS queries and one range of the keys.
#pragma once
#include "layout/hadamard.cuh"
#include "sparse/key_stream.cuh"
#include "sparse/loud_tokens.cuh"

static_assert(EXACT_STEP_KEYS == 8 * EXACT_WARPS, "EXACT_STEP_KEYS must give each warp eight keys to measure");

// A visible or a pinned query, and none of those that the summaries are fitted to.
DEV int exact_row_token(const SparseParams& params, int batch, int head, int row) {
  const Tokens& queries = params.queries;
  const int visible = queries.num_visible(batch, head);
  const int n = sample_index(SAMPLE_TOKENS + 1 + row, params.num_real_queries(batch, head));
  return queries.at(batch, head, min(n < visible ? n : n - visible + queries.routed, queries.count - 1));
}

// How far the value of the quad's key lies from the mean.
DEV float value_distance(const ExactStage& stage, const HeadFrame& frame) {
  Chunk largest = {};
  UNROLL
  for (int i = 0; i < LANE_CHUNKS; i++) {
    // In this order two neighbouring quads use different banks.
    const int chunk = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    const Chunk v = stage.v[threadIdx.x / 4][chunk];
    const Chunk mean = frame.v_mean[chunk];
    UNROLL
    for (int j = 0; j < 4; j++)
      largest.pair[0] = max_x2(largest.pair[0], difference_x2(v.pair[j], mean.pair[j]) & ~NEGATE_BOTH);
  }
  return warp_reduce<1, 4>(max_or_nan(element(largest, 0), element(largest, 1)), Max());
}

// A quad takes one token of the stage.
DEV void describe_tokens(const KeyStream& keys, const HeadFrame& frame, const StreamStage& stage, int first) {
  const SparseParams& params = keys.params;
  const int lane = threadIdx.x % 32;
  const int warp_first = first + threadIdx.x / 32 * 8;
  const i64 index = params.key_head_index(opaque(keys.batch), keys.key_head) * params.base.keys.tokens + warp_first;
  const float value = value_distance(stage, frame);
  const RowFragment k = row_fragment(stage.k[threadIdx.x / 4]);
  if (params.sketches) {
    RowFragment q;
    UNROLL
    for (int i = 0; i < LANE_CHUNKS; i++)
      q.chunk[i] = stage.q[threadIdx.x / 4][stage.q_chunk(threadIdx.x / 4, 4 * i + lane % 4)];
    LaneSketches sketches;
    sketches.add(true, frame.of_keys, k);
    sketches.add(false, frame.of_queries, q);
    sketches.store(params.sketches + index, keys.end_key - warp_first);
  }

  // Lane t of the quad g is left with the key 2t + g % 2.
  const float2 both = largest_rotated(k, row_fragment(frame.of_keys.mean));
  const float other = __shfl_xor_sync(FULL_MASK, lane & 4 ? both.x : both.y, 4);
  const float key = warp_reduce<8, 32>(max_or_nan(lane & 4 ? both.y : both.x, other), Max());
  const int own = lane % 4 * 2 + lane / 4 % 2;
  const Loudness loudness = Loudness::of(int8_scale(key), __shfl_sync(FULL_MASK, value, 4 * own));
  if (lane < 8 && warp_first + own < keys.end_key) params.loudness[index + own] = loudness.bits;
}

// A thread's share of a ValueRange: one pair of channels, of some keys in each step.
struct RangeFinder {
  static constexpr int PAIRS = HEAD_DIM / 2;
  u32 highest = INFINITIES_X2 | NEGATE_BOTH;
  u32 lowest = INFINITIES_X2;

  DEV void add(const ExactStage& stage) {
    UNROLL
    for (int n = 0; n < EXACT_STEP_KEYS; n += EXACT_THREADS / PAIRS) {
      const u32 pair = ((const u32*)stage.v[n + threadIdx.x / PAIRS])[threadIdx.x % PAIRS];
      highest = max_x2(highest, pair);
      lowest = min_x2(lowest, pair);
    }
  }

  DEV void store(ValueRange& range) {
    __shared__ uint2 bounds[EXACT_THREADS];
    bounds[threadIdx.x] = {highest, lowest};
    __syncthreads();
    if (threadIdx.x >= PAIRS) return;
    for (int other = threadIdx.x + PAIRS; other < EXACT_THREADS; other += PAIRS) {
      highest = max_x2(highest, bounds[other].x);
      lowest = min_x2(lowest, bounds[other].y);
    }
    const Chunk both = {{highest, lowest}};
    UNROLL
    for (int i = 0; i < 2; i++) {
      range.highest[2 * threadIdx.x + i] = element(both, i);
      range.lowest[2 * threadIdx.x + i] = element(both, 2 + i);
    }
  }
};

KERNEL(EXACT_THREADS, EXACT_CTAS_PER_SM)
void attend_exact_rows(const __grid_constant__ SparseParams params) {
  wait_for_earlier_kernels();
  const Params& base = params.base;
  const int row_blocks = params.num_exact_rows / EXACT_ROWS;
  const int head_index = blockIdx.x / row_blocks % params.num_heads();
  const int batch = head_index / base.heads;
  const int head = head_index % base.heads;
  const int split = blockIdx.x / row_blocks / params.num_heads();
  const int first_key = split * params.exact_split_keys;
  const int end_key = min(first_key + params.exact_split_keys, base.keys.tokens);
  const bool describes = blockIdx.x % row_blocks == 0 && head % (base.heads / base.key_heads) == 0;
  const KeyStream keys = {params,    batch,   base.key_head(head),
                          first_key, end_key, describes && params.sketches ? head : -1};
  __shared__ HeadFrame frame;
  copy_to_smem<EXACT_THREADS, HeadFrame>(frame, params.samples[params.key_head_index(batch, keys.key_head)]);
  const auto row_of = [&](int r) {
    return opaque(blockIdx.x) % row_blocks * EXACT_ROWS + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * r;
  };

  ExactRow rows[2];
  RowFragment q[2];
  UNROLL
  for (int r = 0; r < 2; r++) {
    rows[r].token = exact_row_token(params, batch, head, row_of(r));
    q[r] = load_row_fragment(base.q.row(batch, head, rows[r].token), base.row_chunks);
  }
  RangeFinder ranges;
  keys.for_each_stage([&](const StreamStage& stage, int first) {
    if (describes) {
      describe_tokens(keys, frame, stage, first);
      ranges.add(stage);
    }
    attend_stage(rows, q, stage, base.scale, first);
  });

  UNROLL
  for (int r = 0; r < 2; r++) {
    const i64 index = (i64)head_index * params.num_exact_rows + row_of(r);
    rows[r].store(params.partial_rows[index * params.exact_splits + split]);
  }
  if (describes) ranges.store(params.ranges[params.key_head_index(batch, keys.key_head) * params.exact_splits + split]);
}
