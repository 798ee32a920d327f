// The keys' half of SLA's linear branch: features(K)^T V, and the features' own sums.
// Each CTA sums one split of one head's tokens. The queries' half is linear/epilogue.cuh.
#include "linear/feature_maps.cuh"
#include "linear/project_means.cuh"
#include "ptx/copy.cuh"

static_assert(KV_SUMS_THREADS == 2 * HEAD_DIM, "KV_SUMS_THREADS must give each warp 16 features");
constexpr int TOKENS_PER_STEP = KV_SUMS_THREADS / 4;

KERNEL(KV_SUMS_THREADS, 512 / KV_SUMS_THREADS)
void linear_kv_sums(const __grid_constant__ KvSumsParams params) {
  wait_for_earlier_kernels();
  // The spare chunk spreads a column over the banks.
  __shared__ Chunk features[TOKENS_PER_STEP][ROW_CHUNKS + 1];
  __shared__ Chunk values[TOKENS_PER_STEP][ROW_CHUNKS + 1];
  const int head = blockIdx.x % params.heads;
  const int split = blockIdx.x / params.heads % params.splits;
  const int batch = blockIdx.x / params.heads / params.splits;
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int row = threadIdx.x / 4;
  const int t = threadIdx.x % 4;

  float acc_kv[ROW_CHUNKS][2][2] = {};
  float acc_k[2][2] = {};
  _Pragma("unroll 1")
  for (int first = split * TOKENS_PER_STEP; first < params.tokens; first += params.splits * TOKENS_PER_STEP) {
    // Stage V and K's features in shared memory. Rows past the end are zeros.
    const bool in_bounds = first + row < params.tokens;
    const RowFragment k = load_row_fragment(params.k.row(batch, head, first + row), in_bounds ? params.row_chunks : 0);
    const RowFragment v = load_row_fragment(params.v.row(batch, head, first + row), in_bounds ? params.row_chunks : 0);
    __syncthreads();
    UNROLL
    for (int i = 0; i < LANE_CHUNKS; i++)
      values[row][4 * i + t] = v.chunk[i];
    float x[LANE_CHANNELS];
    apply_feature_map(x, k, params.feature_map, params.channels);
    const RowFragment mapped = pack_row_fragment(x, in_bounds);
    UNROLL
    for (int i = 0; i < LANE_CHUNKS; i++)
      features[row][4 * i + t] = mapped.chunk[i];
    __syncthreads();

    // Multiply the warp's 16 features by ones and by V.
    UNROLL
    for (int token = 0; token < TOKENS_PER_STEP; token += 16) {
      u32 a[4], b[4];
      ldmatrix_x4_trans(a, &features[token + lane % 16][2 * warp + lane / 16]);
      mma_m16n8k16(acc_k[0], acc_k[1], a, a + 2, ONES_X2, ONES_X2);
      UNROLL
      for (int chunk = 0; chunk < ROW_CHUNKS; chunk += 2) {
        ldmatrix_x4_trans(b, &values[token + lane % 16][chunk + lane / 16]);
        UNROLL
        for (int i = 0; i < 2; i++)
          mma_m16n8k16(acc_kv[chunk + i][0], acc_kv[chunk + i][1], a, a + 2, b[2 * i], b[2 * i + 1]);
      }
    }
  }

  UNROLL
  for (int r = 0; r < 2; r++) {
    const i64 feature =
        (((i64)batch * params.heads + head) * params.splits + split) * HEAD_DIM + 16 * warp + 8 * r + lane / 4;
    if (t == 0) params.k_sums[feature] = acc_k[r][0];
    UNROLL
    for (int chunk = 0; chunk < ROW_CHUNKS; chunk++)
      ((float2*)params.kv_sums)[feature * (HEAD_DIM / 2) + 4 * chunk + t] = {acc_kv[chunk][r][0], acc_kv[chunk][r][1]};
  }
}
