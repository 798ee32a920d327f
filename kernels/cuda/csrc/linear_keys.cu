// The keys' half of SLA's linear branch: features(K) transposed times V, and the features' own sums.
// Each block sums one slice of one head's tokens. The queries' half is linear_queries.cuh.
#include "features.cuh"
#include "view.cuh"

constexpr int THREADS = 2 * HEAD_DIM, TOKENS_AT_ONCE = THREADS / 4;

// job.py mirrors this.
struct LinearJob {
  View k, v;
  float* sums;    // [batch][heads][slices][feature][channel]
  float* totals;  // [batch][heads][slices][feature]
  int heads, tokens, slices, row_chunks, feature_map, channels;
};

// Tokens are the rows in shared memory, and the products run over them.
DEV void load_transposed(u32 (&x)[4], const Chunk* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"((u32)__cvta_generic_to_shared(row)) : "memory");
}

extern "C" __global__ __launch_bounds__(THREADS, 512 / THREADS) void sum_features(const __grid_constant__ LinearJob job) {
  constexpr u32 ONES = BF16 ? 0x3F803F80 : 0x3C003C00;
  // The spare chunk spreads a column over the banks.
  __shared__ Chunk features[TOKENS_AT_ONCE][ROW_CHUNKS + 1], values[TOKENS_AT_ONCE][ROW_CHUNKS + 1];
  const int head = blockIdx.x % job.heads, slice = blockIdx.x / job.heads % job.slices, batch = blockIdx.x / job.heads / job.slices;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = threadIdx.x / 4, t = threadIdx.x % 4;

  // A warp sums 16 features.
  float sums[ROW_CHUNKS][2][2] = {}, totals[2][2] = {};
  _Pragma("unroll 1") for (int first = slice * TOKENS_AT_ONCE; first < job.tokens; first += job.slices * TOKENS_AT_ONCE) {
    const bool exists = first + row < job.tokens;
    const LaneRow k = load_lane_row(job.k.row(batch, head, first + row), exists ? job.row_chunks : 0);
    const LaneRow v = load_lane_row(job.v.row(batch, head, first + row), exists ? job.row_chunks : 0);
    __syncthreads();
    UNROLL for (int i = 0; i < LANE_CHUNKS; i++) values[row][4 * i + t] = v.chunk[i];
    float x[LANE_CHANNELS];
    map_features(x, k, job.feature_map, job.channels);
    const LaneRow mapped = narrow_row(x, exists);
    UNROLL for (int i = 0; i < LANE_CHUNKS; i++) features[row][4 * i + t] = mapped.chunk[i];
    __syncthreads();

    UNROLL for (int token = 0; token < TOKENS_AT_ONCE; token += 16) {
      u32 a[4], b[4];
      load_transposed(a, &features[token + lane % 16][2 * warp + lane / 16]);
      multiply_16(totals[0], totals[1], a, a + 2, ONES, ONES);
      UNROLL for (int chunk = 0; chunk < ROW_CHUNKS; chunk += 2) {
        load_transposed(b, &values[token + lane % 16][chunk + lane / 16]);
        UNROLL for (int i = 0; i < 2; i++) multiply_16(sums[chunk + i][0], sums[chunk + i][1], a, a + 2, b[2 * i], b[2 * i + 1]);
      }
    }
  }
  UNROLL for (int r = 0; r < 2; r++) {
    const i64 feature = (((i64)batch * job.heads + head) * job.slices + slice) * HEAD_DIM + 16 * warp + 8 * r + lane / 4;
    if (t == 0) job.totals[feature] = totals[r][0];
    UNROLL for (int chunk = 0; chunk < ROW_CHUNKS; chunk++)
      ((float2*)job.sums)[feature * (HEAD_DIM / 2) + 4 * chunk + t] = {sums[chunk][r][0], sums[chunk][r][1]};
  }
}
