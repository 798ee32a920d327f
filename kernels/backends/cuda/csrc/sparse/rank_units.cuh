// Predicts the error of summarising each unit for each query block: the unit's softmax weight for the block's nearest
// centroid, times the unit's own factor. A CTA takes 16 query blocks, and its warps share out the nodes.
#pragma once
#include "layout/hadamard.cuh"
#include "ptx/sm80.cuh"
#include "sparse/centroids.cuh"

static_assert(RANK_BLOCKS == 16 && CENTROIDS == 4, "each of four MMAs takes one centroid of 16 query blocks");
constexpr int RANK_WARPS = RANK_THREADS / 32;
constexpr int RANK_ROWS = RANK_BLOCKS * CENTROIDS;
static_assert(RANK_WARPS >= CENTROIDS && RANK_ROWS % RANK_WARPS == 0, "RANK_THREADS must share out the centroids");

// Row 16c + b is centroid c of the CTA's b-th block.
DEV void average_queries(const SparseParams& params, int batch, int head, int first_block,
                         Chunk (&centroids)[RANK_ROWS][ROW_CHUNKS]) {
  CentroidFinder finder = {params, batch, head};
  const auto first_of = [&](int row) {
    return min(first_block + row % RANK_BLOCKS, params.routed_blocks - 1) * QUERY_BLOCK + row / RANK_BLOCKS * 32;
  };
  int next_token = finder.token(first_of(threadIdx.x / 32));
  _Pragma("unroll 1")
  for (int row = threadIdx.x / 32; row < RANK_ROWS; row += RANK_WARPS) {
    const int token = next_token;
    next_token = finder.token(first_of((row + RANK_WARPS) % RANK_ROWS));
    const Chunk mean = finder.average(first_of(row), token);
    if (threadIdx.x % 32 < ROW_CHUNKS) centroids[row][threadIdx.x % 32] = mean;
  }
  finder.offer_odd_rows();
}

// Lane t of a quad holds cores t, t + 4, ... of both operands, so that it reads a summary 16 bytes at a time.
constexpr int LANE_WORDS = HEAD_DIM / 16;

struct CentroidOperands {
  u32 words[CENTROIDS][2 * LANE_WORDS];
  float negated_scale_log2[CENTROIDS][2];
};

// A node's fine summaries, of which lane t of a quad gets the scores of 4t to 4t + 3.
struct SummaryOperands {
  uint4 words[2][LANE_WORDS / 4];
  float bias[4];

  // May be read ahead, past the last node.
  DEV SummaryOperands(const SparseParams& params, const PackedUnits& packed, int node) {
    const int unit = params.first_fine_unit() + min(node, params.nodes - 1);
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    UNROLL
    for (int half = 0; half < 2; half++) {
      UNROLL
      for (int i = 0; i < LANE_WORDS / 4; i++)
        words[half][i] = __ldg((const uint4*)packed.k_row(unit, g / 2 * 4 + 2 * half + g % 2, 4 * i + t));
    }
    *(float4*)bias = __ldg((const float4*)packed.bias(unit) + t);
  }

  // For rows g and g + 8: MAGIC plus the negated scores. What MAGIC adds to a whole row, its log-sum-exp takes away.
  DEV void score(float (&scores)[2][4], const u32 (&centroids)[2 * LANE_WORDS]) const {
    UNROLL
    for (int half = 0; half < 2; half++) {
      u32 acc[4] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
      UNROLL
      for (int i = 0; i < LANE_WORDS; i += 2)
        MmaQK::mma(acc, centroids + 2 * i, (const u32*)words[half] + i);
      UNROLL
      for (int i = 0; i < 4; i++)
        scores[i / 2][2 * half + i % 2] = __uint_as_float(acc[i]);
    }
  }
};

DEV CentroidOperands quantise_centroids(const Chunk (&centroids)[RANK_ROWS][ROW_CHUNKS], float scale, float k_scale) {
  __shared__ u32 words[RANK_ROWS][HEAD_DIM / 16][4];
  __shared__ float scales_log2[RANK_ROWS];
  const int warp = threadIdx.x / 32;
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  if (warp < CENTROIDS) {
    RowFragment rows[2];
    UNROLL
    for (int i = 0; i < 2 * LANE_CHUNKS; i++)
      rows[i % 2].chunk[i / 2] = centroids[16 * warp + g + i % 2 * 8][i / 2 * 4 + t];
    u32 operands[HEAD_DIM / 8];
    const float2 q_scale_log2 = quantise_q(operands, rows, scale);
    UNROLL
    for (int i = 0; i < HEAD_DIM / 8; i++)
      words[16 * warp + g + i % 2 * 8][i / 2][t] = operands[i];
    if (t < 2) scales_log2[16 * warp + g + 8 * t] = (t ? q_scale_log2.y : q_scale_log2.x) * k_scale;
  }
  __syncthreads();
  CentroidOperands operands;
  UNROLL
  for (int c = 0; c < CENTROIDS; c++) {
    UNROLL
    for (int r = 0; r < 2; r++) {
      operands.negated_scale_log2[c][r] = -scales_log2[16 * c + g + 8 * r];
      UNROLL
      for (int i = 0; i < LANE_WORDS; i++)
        operands.words[c][2 * i + r] = words[16 * c + g + 8 * r][i / 4 * 4 + t][i % 4];
    }
  }
  return operands;
}

// Over all the fine summaries, those of pinned keys too.
DEV void centroid_lse(float (&lse_log2)[CENTROIDS][2], const SparseParams& params, const PackedUnits& packed,
                      const CentroidOperands& centroids) {
  __shared__ float warp_lse_log2[RANK_ROWS][RANK_WARPS];
  float row_max[CENTROIDS][2];
  float row_sum[CENTROIDS][2] = {};
  UNROLL
  for (int i = 0; i < 2 * CENTROIDS; i++)
    row_max[i / 2][i % 2] = -HUGE_FLOAT;
  SummaryOperands next(params, packed, warp_index());
  _Pragma("unroll 1")
  for (int node = warp_index(); node < params.nodes; node += RANK_WARPS) {
    const SummaryOperands summaries = next;
    next = SummaryOperands(params, packed, node + RANK_WARPS);
    UNROLL
    for (int c = 0; c < CENTROIDS; c++) {
      float x[2][4];
      summaries.score(x, centroids.words[c]);
      UNROLL
      for (int r = 0; r < 2; r++) {
        float top = row_max[c][r];
        UNROLL
        for (int i = 0; i < 4; i++) {
          x[r][i] = fmaf(x[r][i], centroids.negated_scale_log2[c][r], summaries.bias[i]);
          top = fmaxf(top, x[r][i]);
        }
        row_sum[c][r] *= exp2_fast(row_max[c][r] - top);
        row_max[c][r] = top;
        UNROLL
        for (int i = 0; i < 4; i++)
          row_sum[c][r] += exp2_fast(x[r][i] - top);
      }
    }
  }

  const auto row_of = [](int i) { return i / 2 * 16 + i % 2 * 8 + threadIdx.x % 32 / 4; };
  UNROLL
  for (int i = 0; i < 2 * CENTROIDS; i++) {
    const float top = warp_reduce<1, 4>(row_max[i / 2][i % 2], Max());
    const float sum = warp_reduce<1, 4>(row_sum[i / 2][i % 2] * exp2_fast(row_max[i / 2][i % 2] - top), Sum());
    if (threadIdx.x % 4 == 0) warp_lse_log2[row_of(i)][threadIdx.x / 32] = top + log2_fast(sum);
  }
  __syncthreads();
  UNROLL
  for (int i = 0; i < 2 * CENTROIDS; i++) {
    float top = -HUGE_FLOAT;
    float sum = 0;
    for (const float part : warp_lse_log2[row_of(i)])
      top = fmaxf(top, part);
    for (const float part : warp_lse_log2[row_of(i)])
      sum += exp2_fast(part - top);
    lse_log2[i / 2][i % 2] = top + log2_fast(sum);
  }
}

KERNEL(RANK_THREADS, 512 / RANK_THREADS)
void rank_units(const __grid_constant__ SparseParams params) {
  wait_for_earlier_kernels();
  __shared__ Chunk mean_queries[RANK_ROWS][ROW_CHUNKS];
  __shared__ int histograms[2 * MERIT_BINS];
  const Params& base = params.base;
  const int ctas_per_head = ceil_div(params.routed_blocks, RANK_BLOCKS);
  const int head_index = blockIdx.x / ctas_per_head;
  const int first_block = blockIdx.x % ctas_per_head * RANK_BLOCKS;
  const int batch = head_index / base.heads;
  const int head = head_index % base.heads;
  const i64 key_head_index = params.key_head_index(batch, base.key_head(head));
  const PackedUnits packed(params, batch, base.key_head(head));
  const int t = threadIdx.x % 4;

  for (int i = threadIdx.x; i < 2 * MERIT_BINS; i += RANK_THREADS)
    histograms[i] = 0;
  average_queries(params, batch, head, first_block, mean_queries);
  __syncthreads();
  const CentroidOperands centroids =
      quantise_centroids(mean_queries, base.scale, base.channel_stats[key_head_index].k_scale);
  float lse_log2[CENTROIDS][2];
  centroid_lse(lse_log2, params, packed, centroids);

  // Blocks of hidden queries are left out of the histograms, so that they do not move the head's thresholds.
  const int counted_blocks = ceil_div(params.queries.num_visible(batch, head), QUERY_BLOCK);
  SummaryOperands next(params, packed, warp_index());
  _Pragma("unroll 1")
  for (int node = warp_index(); node < params.routed_nodes; node += RANK_WARPS) {
    const SummaryOperands summaries = next;
    next = SummaryOperands(params, packed, node + RANK_WARPS);
    float factors_log2[4];
    *(float4*)factors_log2 =
        __ldg((const float4*)(params.unit_factors + (key_head_index * params.nodes + node) * UNIT) + t);
    float weights_log2[2][4];
    UNROLL
    for (int c = 0; c < CENTROIDS; c++) {
      float x[2][4];
      summaries.score(x, centroids.words[c]);
      UNROLL
      for (int i = 0; i < 8; i++) {
        const float own = fmaf(x[i / 4][i % 4], centroids.negated_scale_log2[c][i / 4], -lse_log2[c][i / 4]);
        weights_log2[i / 4][i % 4] = c ? fmaxf(weights_log2[i / 4][i % 4], own) : own;
      }
    }

    float offsets[4];
    float highest[4];
    UNROLL
    for (int i = 0; i < 4; i++) {
      offsets[i] = fmaf(summaries.bias[i] + factors_log2[i], MERITS_PER_OCTAVE, MERIT_OF_ONE);
      highest[i] = summaries.bias[i] == MINUS_INFINITY ? 0 : OWN_MERIT;
    }

    UNROLL
    for (int r = 0; r < 2; r++) {
      const int block = first_block + threadIdx.x % 32 / 4 + 8 * r;
      const bool is_own = params.shared_order && (node * UNIT + 4 * t) / TILE_UNITS == block;
      // Nothing reads the bins of merit 0, so what must not count goes there, without a branch.
      const int counted_bits = block < counted_blocks ? -1 : 0;
      u32 merits = 0;
      int best = 0;
      UNROLL
      for (int i = 0; i < 4; i++) {
        const float predicted = fminf(fmaxf(fmaf(weights_log2[r][i], MERITS_PER_OCTAVE, offsets[i]), 1), OWN_MERIT - 1);
        const int merit = is_own ? highest[i] : fminf(predicted, highest[i]);
        atomicAdd(histograms + (merit & counted_bits), 1);
        merits |= merit << 8 * i;
        best = max(best, merit);
      }
      best = -warp_reduce<1, 4>(-best, Min());
      atomicAdd(histograms + MERIT_BINS + (t == 0 ? best & counted_bits : 0), 1);
      const i64 index = ((i64)head_index * params.routed_blocks + block) * params.routed_nodes + node;
      if (block < params.routed_blocks) ((u32*)params.unit_merits)[4 * index + t] = merits;
      if (block < params.routed_blocks && t == 0) params.node_merits[index] = best;
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * MERIT_BINS; i += RANK_THREADS) {
    if (histograms[i]) atomicAdd(params.merit_histograms + (i64)head_index * 2 * MERIT_BINS + i, (u64)histograms[i]);
  }
}
