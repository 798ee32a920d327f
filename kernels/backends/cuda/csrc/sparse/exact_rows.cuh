// Attention in 16 bits for a few queries of each head, against which the call's error is measured. It is bound by
// reading K and V, so it also finds their ranges. A CTA takes EXACT_ROWS queries and one range of the keys.
#pragma once
#include "layout/hadamard.cuh"
#include "ptx/copy.cuh"
#include "sparse/params.cuh"

constexpr int EXACT_THREADS = 2 * EXACT_ROWS;
constexpr int EXACT_WARPS = EXACT_THREADS / 32;
static_assert(EXACT_STEP_KEYS == 8 * EXACT_WARPS, "EXACT_STEP_KEYS must give each warp eight keys to measure");

// The spare chunks spread the loads over the banks.
struct __align__(16) ExactStage {
  Chunk k[EXACT_STEP_KEYS][ROW_CHUNKS + 4];
  Chunk v[EXACT_STEP_KEYS][ROW_CHUNKS + 1];
  float bias[EXACT_STEP_KEYS];
};
static_assert(EXACT_STAGES * sizeof(ExactStage) == EXACT_SMEM_BYTES, "config.py must agree");

DEV u32 max_x2(u32 a, u32 b) {
  u32 y;
  asm("max.NaN." ELEMENT "x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
  return y;
}

DEV u32 min_x2(u32 a, u32 b) {
  u32 y;
  asm("min.NaN." ELEMENT "x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
  return y;
}

struct ExactWork {
  int batch, head, key_head;
  int first_row;
  int split;
  int first_key, end_key;
  const HeadSample* sample;

  DEV ExactWork(const SparseParams& params) {
    const int row_blocks = params.num_exact_rows / EXACT_ROWS;
    const int head_index = blockIdx.x / row_blocks % params.num_heads();
    batch = head_index / params.base.heads;
    head = head_index % params.base.heads;
    key_head = params.base.key_head(head);
    first_row = blockIdx.x % row_blocks * EXACT_ROWS;
    split = blockIdx.x / row_blocks / params.num_heads();
    first_key = split * params.exact_split_keys;
    end_key = min(first_key + params.exact_split_keys, params.base.keys.tokens);
    sample = params.samples + params.key_head_index(batch, key_head);
  }

  // A visible or a pinned query, and none of those that the summaries are fitted to.
  DEV int token(const SparseParams& params, int row) const {
    const Tokens& queries = params.queries;
    const int visible = queries.num_visible(batch, head);
    const int n = sample_index(SAMPLE_TOKENS + 1 + first_row + row, visible + queries.count - queries.routed);
    return queries.at(batch, head, min(n < visible ? n : n - visible + queries.routed, queries.count - 1));
  }

  // Hidden keys, and channels that pad a narrow head, read as the means: they are finite, and widen no range.
  DEV void load_async(const Params& params, ExactStage& stage, int first) const {
    constexpr int ROW_STRIDE = EXACT_THREADS / ROW_CHUNKS;
    const int chunk = opaque(threadIdx.x) % ROW_CHUNKS;
    const int first_row = opaque(threadIdx.x) / ROW_CHUNKS;
    const char* k = params.k.row(batch, key_head, first + first_row) + 16 * chunk;
    const char* v = params.v.row(batch, key_head, first + first_row) + 16 * chunk;
    const char* key_bias = params.key_bias.row(batch, key_head, first + first_row);
    UNROLL
    for (int i = 0; i < EXACT_STEP_KEYS; i += ROW_STRIDE) {
      const int key = first_row + i;
      float bias = first + key < end_key ? 0 : MINUS_INFINITY;
      if (params.key_bias.data && bias == 0) bias = __ldg((const float*)key_bias + i);
      const bool is_read = bias != MINUS_INFINITY && chunk < params.row_chunks;
      cp_async_16(smem_address(&stage.k[key][chunk]), is_read ? k : (const char*)(sample->of_keys.mean + chunk));
      cp_async_16(smem_address(&stage.v[key][chunk]), is_read ? v : (const char*)(sample->v_mean + chunk));
      if (chunk == 0) stage.bias[key] = bias;
      k += ROW_STRIDE * params.k.token_bytes;
      v += ROW_STRIDE * params.v.token_bytes;
    }
  }
};

DEV RowFragment key_fragment(const ExactStage& stage, int key) {
  RowFragment fragment;
  UNROLL
  for (int i = 0; i < LANE_CHUNKS; i++)
    fragment.chunk[i] = stage.k[key][4 * i + threadIdx.x % 4];
  return fragment;
}

// A thread's share of a KvRange: a quarter of one key in each step, and one pair of V's channels.
struct RangeFinder {
  static constexpr int PAIRS = HEAD_DIM / 2;
  float k_scale = 0;
  u32 highest, lowest;

  DEV void add(const ExactStage& stage, const HeadSample& sample, bool is_first) {
    const RowFragment key = key_fragment(stage, threadIdx.x / 4);
    const RowFragment mean = load_row_fragment((const char*)sample.of_keys.mean + opaque(0), ROW_CHUNKS);
    // The rotation takes two rows. The compiler drops the work for the second.
    float x[2][LANE_CHANNELS];
    hadamard_rotate(x, {key, key}, &mean);
    k_scale = max_or_nan(k_scale, int8_scale(x[0]));
    UNROLL
    for (int n = 0; n < EXACT_STEP_KEYS; n += EXACT_THREADS / PAIRS) {
      const u32 pair = ((const u32*)stage.v[n + threadIdx.x / PAIRS])[threadIdx.x % PAIRS];
      highest = is_first && n == 0 ? pair : max_x2(highest, pair);
      lowest = is_first && n == 0 ? pair : min_x2(lowest, pair);
    }
  }

  DEV void store(KvRange& range) {
    __shared__ uint2 bounds[EXACT_THREADS];
    __shared__ float warp_scales[EXACT_WARPS];
    bounds[threadIdx.x] = {highest, lowest};
    const float warp_scale = warp_reduce<1, 32>(k_scale, Max());
    if (threadIdx.x % 32 == 0) warp_scales[threadIdx.x / 32] = warp_scale;
    __syncthreads();
    const float scale = warp_reduce<1, EXACT_WARPS>(warp_scales[threadIdx.x % EXACT_WARPS], Max());
    if (threadIdx.x == 0) range.k_scale = scale;
    if (threadIdx.x >= PAIRS) return;
    for (int other = threadIdx.x + PAIRS; other < EXACT_THREADS; other += PAIRS) {
      highest = max_x2(highest, bounds[other].x);
      lowest = min_x2(lowest, bounds[other].y);
    }
    const Chunk both = {{highest, lowest}};
    UNROLL
    for (int i = 0; i < 2; i++) {
      range.v_highest[2 * threadIdx.x + i] = element(both, i);
      range.v_lowest[2 * threadIdx.x + i] = element(both, 2 + i);
    }
  }
};

// Online softmax for one of a lane's two rows. The sums are this lane's part.
struct ExactRow {
  int token;
  float acc_o[HEAD_DIM / 4] = {};
  float row_max = -HUGE_FLOAT;
  float row_sum = 0;
  float own_sum = 0;
  float near_sum = 0;

  // Turns scores, in log2 units, into probabilities.
  DEV void softmax(float (&p)[EXACT_STEP_KEYS / 4], int first_key) {
    float step_max = p[0];
    UNROLL
    for (int i = 1; i < EXACT_STEP_KEYS / 4; i++)
      step_max = fmaxf(step_max, p[i]);
    const float new_max = fmaxf(row_max, warp_reduce<1, 4>(step_max, Max()));
    if (new_max > row_max) {
      const float rescale = exp2_fast(row_max - new_max);
      row_max = new_max;
      row_sum *= rescale;
      own_sum *= rescale;
      near_sum *= rescale;
      UNROLL
      for (int i = 0; i < HEAD_DIM / 4; i++)
        acc_o[i] *= rescale;
    }
    UNROLL
    for (int i = 0; i < EXACT_STEP_KEYS / 4; i++) {
      p[i] = exp2_fast(p[i] - row_max);
      row_sum += p[i];
    }
    if (abs(first_key - token) > NEAR_TOKENS + EXACT_STEP_KEYS) return;
    UNROLL
    for (int i = 0; i < EXACT_STEP_KEYS / 4; i++) {
      const int distance = abs(first_key + i / 2 * 8 + (int)threadIdx.x % 4 * 2 + i % 2 - token);
      own_sum += distance == 0 ? p[i] : 0;
      near_sum += distance != 0 && distance <= NEAR_TOKENS ? p[i] : 0;
    }
  }

  DEV void store(AttentionRow& row) const {
    const float sum = warp_reduce<1, 4>(row_sum, Sum());
    const float inv_sum = sum == 0 ? 0 : __fdividef(1.f, sum);
    UNROLL
    for (int i = 0; i < HEAD_DIM / 4; i += 2)
      ((float2*)row.out)[2 * i + threadIdx.x % 4] = {acc_o[i] * inv_sum, acc_o[i + 1] * inv_sum};
    const float own_share = warp_reduce<1, 4>(own_sum, Sum()) * inv_sum;
    const float near_share = warp_reduce<1, 4>(near_sum, Sum()) * inv_sum;
    if (threadIdx.x % 4) return;
    row.lse_log2 = row_max + log2_fast(sum);
    row.own_share = own_share;
    row.near_share = near_share;
    row.token = token;
  }
};

KERNEL(EXACT_THREADS, EXACT_CTAS_PER_SM)
void attend_exact_rows(const __grid_constant__ SparseParams params) {
  const Params& base = params.base;
  const ExactWork work(params);
  const int lane = threadIdx.x % 32;
  const int row = threadIdx.x / 32 * 16 + lane / 4;
  const int num_steps = ceil_div(work.end_key - work.first_key, EXACT_STEP_KEYS);
  const auto stage_of = [](int step) -> ExactStage& { return dynamic_smem<ExactStage>()[step % EXACT_STAGES]; };
  const auto load_async = [&](int step) {
    if (step < num_steps) work.load_async(base, stage_of(step), work.first_key + step * EXACT_STEP_KEYS);
    cp_async_commit();
  };
  for (int step = 0; step < EXACT_STAGES - 1; step++)
    load_async(step);

  ExactRow rows[2];
  RowFragment q[2];
  UNROLL
  for (int r = 0; r < 2; r++) {
    rows[r].token = work.token(params, row + 8 * r);
    q[r] = load_row_fragment(base.q.row(work.batch, work.head, rows[r].token), base.row_chunks);
  }
  const bool finds_ranges = work.first_row == 0 && work.head % (base.heads / base.key_heads) == 0;
  RangeFinder ranges;

  _Pragma("unroll 1")
  for (int step = 0; step < num_steps; step++) {
    const ExactStage& stage = stage_of(step);
    cp_async_wait<EXACT_STAGES - 2>();
    __syncthreads();
    load_async(step + EXACT_STAGES - 1);
    if (finds_ranges) ranges.add(stage, *work.sample, step == 0);

    // S = Q K^T.
    float p[2][EXACT_STEP_KEYS / 4] = {};
    UNROLL
    for (int n = 0; n < EXACT_STEP_KEYS / 8; n++)
      add_dot_products(p[0] + 2 * n, p[1] + 2 * n, q, key_fragment(stage, 8 * n + lane / 4));

    // P = softmax(S).
    UNROLL
    for (int r = 0; r < 2; r++) {
      UNROLL
      for (int i = 0; i < EXACT_STEP_KEYS / 4; i++)
        p[r][i] = fmaf(p[r][i], base.scale * LOG2_E, stage.bias[i / 2 * 8 + lane % 4 * 2 + i % 2]);
      rows[r].softmax(p[r], work.first_key + step * EXACT_STEP_KEYS);
    }

    // O += P V.
    UNROLL
    for (int first = 0; first < EXACT_STEP_KEYS; first += 16) {
      u32 probs[2][2];
      UNROLL
      for (int i = 0; i < 4; i++)
        probs[i / 2][i % 2] = pack_x2(p[i / 2][first / 4 + i % 2 * 2], p[i / 2][first / 4 + i % 2 * 2 + 1]);
      UNROLL
      for (int n = 0; n < HEAD_DIM / 16; n++) {
        u32 v[4];
        ldmatrix_x4_trans(v, &stage.v[first + lane % 16][2 * n + lane / 16]);
        UNROLL
        for (int half = 0; half < 4; half += 2) {
          const int column = 4 * n + half;
          mma_m16n8k16(rows[0].acc_o + column, rows[1].acc_o + column, probs[0], probs[1], v[half], v[half + 1]);
        }
      }
    }
  }

  UNROLL
  for (int r = 0; r < 2; r++) {
    const i64 index = params.head_index(work.batch, work.head) * params.num_exact_rows + work.first_row + row + 8 * r;
    rows[r].store(params.partial_rows[index * params.exact_splits + work.split]);
  }
  const i64 key_head_index = params.key_head_index(work.batch, work.key_head);
  if (finds_ranges) ranges.store(params.ranges[key_head_index * params.exact_splits + work.split]);
}
