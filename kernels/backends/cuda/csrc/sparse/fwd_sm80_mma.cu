// Sparse attention on gathered units, on mma.sync. It has the phases of attention/fwd_sm80_mma.cu, and differs in its
// loader: each 16 threads of the first warpgroup copy one unit of a tile, and mask its summaries.
#include "attention/load_q.cuh"
#include "ptx/sm80.cuh"
#include "sparse/epilogue.cuh"

constexpr int THREADS = 2 * BLOCK_M;
static_assert(!WGMMA && HAS_MASK, "WGMMA must be 0 and HAS_MASK 1: this kernel reads units packed for mma.sync");
static_assert(STAGES == 2, "STAGES must be 2 on mma.sync");
static_assert(STAGES * TILE_BYTES + sizeof(GroupErrors) + Q_SMEM_BYTES == SMEM_BYTES, "config.py must agree");

struct UnitLoader {
  const SparseParams& params;
  PackedUnits packed;
  UnitList list;
  // The shuffle tells the compiler that a warp never diverges on this.
  const int warpgroup = __shfl_sync(FULL_MASK, threadIdx.x / 128, 0);

  DEV static int stage_offset(int step) { return step % STAGES * TILE_BYTES; }
  DEV bool loads(int step) const { return warpgroup == 0 && step < list.num_steps; }
  DEV static int slot() { return opaque(threadIdx.x) / UNIT % TILE_UNITS; }
  DEV static int key() { return opaque(threadIdx.x) % UNIT; }
  DEV u32 entry(int step) const { return list.entry(step, slot()); }

  // Each of these two commits one group of copies, which is empty past the last step.
  // The first returns the bias of the thread's key, and the second stores it.
  DEV float load_k_async(int step, u32 entry) const {
    float bias = 0;
    if (loads(step)) {
      const int unit = params.unit_of(entry);
      const u32 place = smem_base() + stage_offset(step) + slot() * K_UNIT_BYTES + key() * 16;
      UNROLL
      for (int offset = 0; offset < K_UNIT_BYTES; offset += 16 * UNIT)
        cp_async_16(place + offset, packed.k(unit) + key() * 16 + offset);
      if (step >= list.first_biased_step) bias = __ldg(packed.bias(unit) + key());
    }
    cp_async_commit();
    return bias;
  }

  DEV void load_v_async(int step, u32 entry, float bias) const {
    if (loads(step)) {
      const char* src = packed.v(params.unit_of(entry)) + key() * 16;
      const u32 place = smem_base() + stage_offset(step) + TILE_V_OFFSET + slot() * V_UNIT_BYTES + key() * 16;
      // A loop, because without a branch here ptxas moves the softmax into the next phase.
      _Pragma("unroll 1")
      for (int offset = 0; offset < V_UNIT_BYTES; offset += 4 * 16 * UNIT) {
        UNROLL
        for (int i = 0; i < 4; i++)
          cp_async_16(place + offset + i * 16 * UNIT, src + offset + i * 16 * UNIT);
      }
      float* biases = dynamic_smem<float>(stage_offset(step) + TILE_BIAS_OFFSET);
      biases[UNIT * slot() + key()] = is_masked(entry, key()) ? MINUS_INFINITY : bias;
    }
    cp_async_commit();
  }
};

DEV LaneRows lane_rows(const SparseParams& params, const SparseTile& tile) {
  return {params, tile, tile.token(params, lane_row()), tile.token(params, lane_row() + 8)};
}

KERNEL(THREADS, 1)
void sparse_fwd(const __grid_constant__ SparseParams params) {
  const SparseTile tile = SparseTile::at(params, blockIdx.x);
  if (params.max_error && tile.is_skipped(params)) return;

  // Prologue: load the first tile, and quantise Q meanwhile.
  const UnitLoader loader = {params, {params, tile.batch, params.base.key_head(tile.head)}, {params, tile}};
  const u32 first_entry = loader.entry(0);
  u32 next_entry = loader.entry(1);
  loader.load_v_async(0, first_entry, loader.load_k_async(0, first_entry));
  const float k_scale = tile.k_scale(params);
  QFragment q;
  const float2 q_scale_log2 = load_and_quantise_q(params.base, lane_rows(params, tile), q.operands);
  q.store_to_smem({q_scale_log2.x * k_scale, q_scale_log2.y * k_scale});
  Softmax softmax(q.is_odd_lane());

  // The second warpgroup falls one phase behind the first.
  if (loader.warpgroup == 1) named_barrier_sync<THREADS>();

  _Pragma("unroll 1")
  for (int step = 0; step < loader.list.num_steps; step++) {
    const u32 stage = smem_base() + UnitLoader::stage_offset(step);
    const u32 entry_after_next = loader.entry(step + 2);

    // Phase 1: S = Q K^T. Wait for this tile's K, and start loading the next K.
    cp_async_wait<1>();
    named_barrier_sync<THREADS>();
    const float next_bias = loader.load_k_async(step + 1, next_entry);
    Scores scores;
    gemm_qk(scores, q.operands, stage);

    // Phase 2: P = softmax(S), rounded to PV's type.
    named_barrier_sync<THREADS>();
    Probs probs;
    const bool is_biased = step >= loader.list.first_biased_step;
    softmax.compute_probs(probs, scores, q.scale_log2(), stage, gathered_header(), is_biased,
                          [] { return only_the_bias(); });
    fence_operand(probs);

    // Phase 3: O = O x rescale + P V. Wait for this tile's V, and start loading the rest of the next tile.
    cp_async_wait<1>();
    named_barrier_sync<THREADS>();
    loader.load_v_async(step + 1, next_entry, next_bias);
    TileAcc acc;
    gemm_pv(acc, probs, stage);
    softmax.rescale_and_accumulate(acc);
    fence_operand(softmax.acc_o);

    q.reload_from_smem();
    next_entry = entry_after_next;
  }

  // Arrive at the barrier that the second warpgroup has still to pass.
  if (loader.warpgroup == 0) named_barrier_sync<THREADS>();
  // The main loop has no registers to spare for these.
  const SparseTile finished = SparseTile::at(params, opaque(blockIdx.x));
  GroupErrors& errors = *dynamic_smem<GroupErrors>(STAGES * TILE_BYTES);
  sparse_epilogue(params, finished, lane_rows(params, finished), softmax, Correction(params, finished), errors);
}
