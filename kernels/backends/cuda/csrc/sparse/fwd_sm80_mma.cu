// Sparse attention on gathered units, on mma.sync. It has the phases of attention/fwd_sm80_mma.cu, and differs in its
// loader: each 16 threads of the first warpgroup copy one unit of a tile, and mask its summaries.
#include "attention/load_q.cuh"
#include "sparse/epilogue.cuh"
#if TURING
#include "sparse/loader_sm75.cuh"
#else
#include "sparse/loader_sm80.cuh"
#endif

static_assert(!WGMMA && HAS_MASK, "WGMMA must be 0 and HAS_MASK 1: this kernel reads units packed for mma.sync");
static_assert(STAGES * TILE_BYTES + sizeof(GroupErrors) + Q_SMEM_BYTES == SMEM_BYTES, "config.py must agree");

DEV LaneRows lane_rows(const SparseParams& params, const SparseTile& tile) {
  return {params, tile, tile.token(params, lane_row()), tile.token(params, lane_row() + 8)};
}

KERNEL(THREADS, 1)
void sparse_fwd(const __grid_constant__ SparseParams params) {
  wait_for_earlier_kernels();
  const SparseTile tile = SparseTile::at(params, blockIdx.x);
  if (tile.is_skipped(params)) return;

  // Prologue: load the first tile, and quantise Q meanwhile.
  UnitLoader loader = {{params, {params, tile.batch, params.base.key_head(tile.head)}, {params, tile}}};
  const u32 first_entry = loader.entry(0);
  u32 next_entry = loader.entry(1);
  loader.load_first(first_entry);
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

    // Phase 1: S = Q K^T.
    loader.begin_qk(step, next_entry);
    Scores scores;
    gemm_qk(scores, q, stage);

    // Phase 2: P = softmax(S), rounded to PV's type.
    loader.begin_softmax();
    Probs probs;
    const bool is_biased = step >= loader.list.first_biased_step;
    softmax.compute_probs(probs, scores, q.scale_log2(), stage, gathered_header(), is_biased,
                          [] { return only_the_bias(); });
    fence_operand(probs);

    // Phase 3: O = O x rescale + P V.
    loader.begin_pv(step, next_entry);
    add_pv(softmax, probs, stage, [] {});

    next_entry = entry_after_next;
  }

  // Arrive at the barrier that the second warpgroup has still to pass.
  if (loader.warpgroup == 0) named_barrier_sync<THREADS>();
  // The main loop has no registers to spare for these.
  const SparseTile finished = SparseTile::at(params, opaque(blockIdx.x));
  GroupErrors& errors = *dynamic_smem<GroupErrors>(STAGES * TILE_BYTES);
  sparse_epilogue(params, finished, lane_rows(params, finished), softmax, Correction(params, finished), errors);
}
