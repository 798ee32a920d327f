// From a sample of a head's tokens: their means, and the probes that see most of the variance of the scores.
// Those are the leading singular vectors of Q K^T, found by subspace iteration on the two covariances.
// One CTA takes a key head's Q and K, and another its V. Each warp takes 16 channels.
#pragma once
#include "ptx/copy.cuh"
#include "regroup/params.cuh"

static_assert(FIT_THREADS == 2 * HEAD_DIM, "FIT_THREADS must give each warp 16 channels");
// The spare chunk spreads a column over the banks.
typedef Chunk SampleRow[ROW_CHUNKS + 1];
// Shared memory holds HELD_TOKENS of the sample at a time: all of it, except on Turing.
static_assert(HELD_TOKENS * sizeof(SampleRow) == FIT_SMEM_BYTES, "config.py must agree");

// A lane's share of the warp's 16 rows of a covariance, as accumulators.
typedef float Covariance[2][HEAD_DIM / 4];
typedef float Basis[HEAD_DIM][PROBES + 4];

// Keys are probed by every query head that shares them, so a sample takes its tokens from `heads` heads in turn.
DEV void load_sample(const RegroupParams& params, const View& x, const Tokens& tokens, int batch, int first_head,
                     int heads, int first) {
  __shared__ const char* sources[HELD_TOKENS];
  const int visible = tokens.num_visible(batch, first_head);
  for (int i = threadIdx.x; i < HELD_TOKENS; i += FIT_THREADS) {
    const int n = first + i;
    sources[i] = x.row(batch, first_head + n % heads, tokens.at(batch, first_head, sample_index(n + 1, visible)));
  }
  __syncthreads();
  const int chunk = threadIdx.x % ROW_CHUNKS;
  _Pragma("unroll 8")
  for (int n = threadIdx.x / ROW_CHUNKS; n < HELD_TOKENS; n += FIT_THREADS / ROW_CHUNKS) {
    Chunk& place = dynamic_smem<SampleRow>()[n][chunk];
    if (visible && chunk < params.row_chunks) {
      cp_async_16(smem_address(&place), sources[n] + 16 * chunk);
    } else {
      place = {};
    }
  }
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
}

// Zeroes the held rows that are not finite, or more than `ratio` times the usual size.
DEV void drop_outliers(float ratio) {
  __shared__ float sizes_log2[HELD_TOKENS];
  _Pragma("unroll 1")
  for (int n = threadIdx.x; n < HELD_TOKENS; n += FIT_THREADS) {
    Chunk largest = {};
    _Pragma("unroll 4")
    for (int i = 0; i < ROW_CHUNKS; i++) {
      const Chunk chunk = dynamic_smem<SampleRow>()[n][i];
      for (const u32 pair : chunk.pair)
        largest.pair[0] = max_x2(largest.pair[0], pair & 0x7FFF7FFF);
    }
    sizes_log2[n] = log2_fast(max_or_nan(element(largest, 0), element(largest, 1)));
  }
  __syncthreads();
  float sum = 0;
  int count = 0;
  for (int n = threadIdx.x % 32; n < HELD_TOKENS; n += 32) {
    const bool counts = fabsf(sizes_log2[n]) < HUGE_FLOAT;
    sum += counts ? sizes_log2[n] : 0;
    count += counts;
  }
  const float limit_log2 = __fdividef(warp_reduce<1, 32>(sum, Sum()), redux_sum(count)) + log2_fast(ratio);
  _Pragma("unroll 1")
  for (int i = 0; i < HELD_TOKENS / 32; i++) {
    const int n = 32 * i + threadIdx.x % 32;
    if (sizes_log2[n] <= limit_log2) continue;
    dynamic_smem<SampleRow>()[n][threadIdx.x / 32 * 2] = {};
    dynamic_smem<SampleRow>()[n][threadIdx.x / 32 * 2 + 1] = {};
  }
  __syncthreads();
}

// Leaves the sample's mean in `mean`, and rounded in `rounded_mean`.
// The sample's last part is held to begin with. `load_part` brings the others, and its first is held at the end.
template <typename LoadPart>
DEV void measure_sample(Covariance& covariance, float (&mean)[HEAD_DIM], Chunk* rounded_mean, bool needs_covariance,
                        LoadPart load_part) {
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  float sums[2][2] = {};
  _Pragma("unroll 1")
  for (int first = 0; first < SAMPLE_TOKENS; first += 16) {
    const int held = HELD_TOKENS < SAMPLE_TOKENS ? first % HELD_TOKENS : first;
    if (held != first && held == 0) load_part(SAMPLE_TOKENS - HELD_TOKENS - first);
    const Chunk* row = dynamic_smem<SampleRow>()[held + lane % 16] + lane / 16;
    u32 own[4];
    ldmatrix_x4_trans(own, row + 2 * warp);
    mma_m16n8k16(sums[0], sums[1], own, own + 2, ONES_X2, ONES_X2);
    if (!needs_covariance) continue;
    UNROLL
    for (int n = 0; n < HEAD_DIM / 16; n++) {
      u32 other[4];
      ldmatrix_x4_trans(other, row + 2 * n);
      UNROLL
      for (int half = 0; half < 4; half += 2) {
        const int column = 4 * n + half;
        mma_m16n8k16(covariance[0] + column, covariance[1] + column, own, own + 2, other[half], other[half + 1]);
      }
    }
  }
  UNROLL
  for (int r = 0; r < 2; r++) {
    if (lane % 4 == 0) mean[16 * warp + 8 * r + lane / 4] = sums[r][0] / SAMPLE_TOKENS;
  }
  __syncthreads();
  if (threadIdx.x < HEAD_DIM) ((u16*)rounded_mean)[threadIdx.x] = pack_x2(mean[threadIdx.x], 0);
  UNROLL
  for (int r = 0; r < 2; r++) {
    UNROLL
    for (int i = 0; i < HEAD_DIM / 4; i++) {
      const float product = sums[r][0] * mean[i / 2 * 8 + lane % 4 * 2 + i % 2];
      covariance[r][i] = (covariance[r][i] - product) / SAMPLE_TOKENS;
    }
  }
}

// Sets z to the covariance times y, and gram to y^T z. Returns its trace: the variance that y sees.
DEV float apply_covariance(Basis& z, float (&gram)[PROBES][PROBES], const Covariance& covariance, const Basis& y) {
  const int lane = threadIdx.x % 32;
  float sums[2][PROBES] = {};
  UNROLL
  for (int i = 0; i < HEAD_DIM / 4; i++) {
    UNROLL
    for (int probe = 0; probe < PROBES; probe++) {
      const float entry = y[i / 2 * 8 + lane % 4 * 2 + i % 2][probe];
      sums[0][probe] = fmaf(covariance[0][i], entry, sums[0][probe]);
      sums[1][probe] = fmaf(covariance[1][i], entry, sums[1][probe]);
    }
  }
  UNROLL
  for (int r = 0; r < 2; r++) {
    warp_reduce_scatter<1, 4>(sums[r]);
    UNROLL
    for (int i = 0; i < PROBES / 4; i++)
      z[threadIdx.x / 32 * 16 + 8 * r + lane / 4][lane % 4 * (PROBES / 4) + i] = sums[r][i];
  }
  __syncthreads();
  // A quad takes four entries, and shares out the channels.
  _Pragma("unroll 1")
  for (int entry = threadIdx.x; entry < PROBES * PROBES; entry += FIT_THREADS) {
    float parts[4] = {};
    _Pragma("unroll 8")
    for (int i = 0; i < HEAD_DIM / 4; i++) {
      const int channel = 4 * i + lane % 4;
      const float4 four = ((const float4*)z[channel])[entry % PROBES / 4];
      const float others[4] = {four.x, four.y, four.z, four.w};
      UNROLL
      for (int j = 0; j < 4; j++)
        parts[j] = fmaf(y[channel][entry / PROBES], others[j], parts[j]);
    }
    warp_reduce_scatter<1, 4>(parts);
    gram[entry / PROBES][entry % PROBES] = parts[0];
  }
  __syncthreads();
  return warp_reduce<1, PROBES>(gram[lane % PROBES][lane % PROBES], Sum());
}

// Cholesky QR: y = z L^-T, where gram = L L^T. Each warp factors the matrix for itself, a row in each lane.
// A probe that adds nothing to those before it becomes zero.
DEV void orthonormalise(Basis& y, const Basis& z, const float (&gram)[PROBES][PROBES]) {
  const int channel = threadIdx.x % HEAD_DIM;
  float row[PROBES];
  float x[PROBES];
  UNROLL
  for (int j = 0; j < PROBES; j++) {
    row[j] = gram[j][threadIdx.x % PROBES];
    x[j] = z[channel][j];
  }
  UNROLL
  for (int j = 0; j < PROBES; j++) {
    const float pivot = __shfl_sync(FULL_MASK, row[j], j);
    const float inv_diagonal = pivot > MIN_PIVOT * fabsf(gram[j][j]) ? rsqrtf(pivot) : 0;
    row[j] *= inv_diagonal;
    x[j] *= inv_diagonal;
    UNROLL
    for (int later = j + 1; later < PROBES; later++) {
      const float factor = __shfl_sync(FULL_MASK, row[j], later);
      row[later] = fmaf(-row[j], factor, row[later]);
      x[later] = fmaf(-x[j], factor, x[later]);
    }
    if (threadIdx.x < HEAD_DIM) y[channel][j] = x[j];
  }
  __syncthreads();
}

DEV void store_probes(Projection& projection, const Basis& y) {
  const int step = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  u32 words[4];
  UNROLL
  for (int i = 0; i < 4; i++) {
    const int channel = step / 2 * 32 + lane % 4 * 8 + step % 2 * 4 + i / 2 * 2;
    const int probe = lane / 4 + i % 2 * 8;
    words[i] = pack_x2(y[channel][probe], y[channel + 1][probe]);
  }
  projection.probes[step][lane] = {words[0], words[1], words[2], words[3]};
  __syncthreads();
  if (step) return;
  float scores[2][2] = {};
  projection.add_scores(scores, row_fragment(projection.mean));
  if (lane % 4 == 0) projection.offsets[lane / 4] = {-scores[0][0], -scores[1][0]};
}

enum { VALUES, QUERIES, KEYS };

KERNEL(FIT_THREADS, 1)
void fit_probes(const __grid_constant__ RegroupParams params) {
  wait_for_earlier_kernels();
  __shared__ __align__(16) Basis y, z;
  __shared__ float gram[PROBES][PROBES];
  __shared__ float mean[HEAD_DIM];
  const int head_index = blockIdx.x % (params.batches * params.key_heads);
  const bool takes_values = head_index != blockIdx.x;
  const int batch = head_index / params.key_heads;
  const int key_head = head_index % params.key_heads;
  const int group_size = params.heads / params.key_heads;
  const bool sorts = (params.sorts_queries || params.sorts_keys) && !takes_values;
  const SampleRow* rows = dynamic_smem<SampleRow>();
  HeadSample& sample = params.samples[head_index];
  sample.keeps_order = false;

  // Step 1: the means of V, Q and K, and the covariances of the last two. This code runs once on a few multiprocessors,
  // so it waits for its instructions: loops that swap registers are faster than copies of their bodies.
  Covariance latest = {}, other;
  _Pragma("unroll 1")
  for (int operand = takes_values ? VALUES : QUERIES; operand <= (takes_values ? VALUES : KEYS); operand++) {
    UNROLL
    for (int i = 0; i < HEAD_DIM / 2; i++) {
      other[i % 2][i / 2] = latest[i % 2][i / 2];
      latest[i % 2][i / 2] = 0;
    }
    const bool is_queries = operand == QUERIES;
    const View& x = is_queries ? params.q : operand == KEYS ? params.k : params.v;
    const int heads = is_queries ? group_size : 1;
    const auto load_part = [&](int first) {
      load_sample(params, x, is_queries ? params.queries : params.keys, batch, key_head * heads, heads, first);
      // A query that is not finite must spoil only its own row, and loud tokens must not move the means.
      drop_outliers(is_queries ? HUGE_FLOAT : SAMPLE_OUTLIER_RATIO);
    };
    load_part(SAMPLE_TOKENS - HELD_TOKENS);
    Chunk* rounded_mean = is_queries ? sample.of_queries.mean : operand == KEYS ? sample.of_keys.mean : sample.v_mean;
    measure_sample(latest, mean, rounded_mean, sorts, load_part);
    if (!is_queries) continue;
    // The first queries are those that summaries are fitted to, and the start of the iteration.
    _Pragma("unroll 1")
    for (int i = threadIdx.x; i < PROBES * HEAD_DIM; i += FIT_THREADS) {
      const int channel = i % HEAD_DIM;
      const u16 bits = ((const u16*)rows[i / HEAD_DIM])[channel];
      ((u16*)sample.queries)[i] = bits;
      y[channel][i / HEAD_DIM] = element({{bits}}, 0) - mean[channel];
    }
  }
  if (!sorts) return;

  // Step 2: each covariance in turn makes the other operand's probes from its own.
  _Pragma("unroll 1")
  for (int step = 0; step <= FIT_STEPS; step++) {
    const float variance = apply_covariance(z, gram, latest, y);
    if (step >= FIT_STEPS - 1) {
      Projection& projection = step % 2 ? sample.of_queries : sample.of_keys;
      store_probes(projection, y);
      const float steps = (step % 2 ? QUERY_WEIGHT : 1) * SKETCH_STEPS;
      if (threadIdx.x == 0) projection.scale = steps * rsqrtf(fmaxf(variance, 1e-30f));
      if (step == FIT_STEPS) return;
    }
    orthonormalise(y, z, gram);
    UNROLL
    for (int i = 0; i < HEAD_DIM / 2; i++) {
      const float entry = latest[i % 2][i / 2];
      latest[i % 2][i / 2] = other[i % 2][i / 2];
      other[i % 2][i / 2] = entry;
    }
  }
}
