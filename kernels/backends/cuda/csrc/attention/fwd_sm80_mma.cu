// Quantised attention for Turing, Ampere, Ada and Blackwell, on mma.sync. It also runs on Hopper, where it is tested.
// Unlike fwd_sm90_wgmma.cu it has no producer warp and one or two stages: no more fit an RTX card's shared memory.
// Each warp takes 16 query rows through three phases per tile: Q K^T, softmax, P V. Each warpgroup runs one phase
// behind the one before it, so that one's softmax overlaps the others' MMAs.
// The loader begins each phase, with a barrier.
#include "attention/epilogue.cuh"
#include "attention/load_q.cuh"
#if TURING
#include "attention/loader_sm75.cuh"
#else
#include "attention/loader_sm80.cuh"
#endif

static_assert(!WGMMA, "WGMMA must be 0: this kernel reads tiles that were packed for mma.sync");
static_assert(STAGES * TILE_BYTES + Q_SMEM_BYTES == SMEM_BYTES, "config.py must agree");

// Three warpgroups leave the sums that end P V to the next tile's first phase, when another has MMAs to run. With two,
// that would leave a softmax too few MMAs beside it.
constexpr bool DEFERS_SUMS = WARPGROUPS == 3;

KERNEL(THREADS, 1)
void attention_fwd(const __grid_constant__ Params params) {
  wait_for_earlier_kernels();
  const WorkTile work(params, blockIdx.x);
  if (work.is_empty(params)) return;

  // Prologue: load the first tile, and quantise Q meanwhile.
  const KeyBlockList key_blocks = work.key_blocks(params);
  TileLoader loader = {params, work.first_tile(params), key_blocks.num_steps};
  u32 n_block = key_blocks.n_block(0);
  u32 next_n_block = key_blocks.n_block(1);
#if TURING
  loader.load_k(0, n_block);
#else
  loader.load_async<PART_K>(0, n_block);
  loader.load_async<PART_HEADER_AND_BIAS>(0, n_block);
  loader.load_async<PART_V>(0, n_block);
#endif
  QFragment q;
  q.store_to_smem(load_and_quantise_q(params, work, q.operands));
  Softmax softmax(q.is_odd_lane());

  // Fall one phase behind the warpgroup before this one.
  for (int phase = 0; phase < loader.warpgroup; phase++)
    named_barrier_sync<THREADS>();

  if (DEFERS_SUMS) loader.begin_qk(0, n_block, next_n_block);
  _Pragma("unroll 1")
  for (int step = 0; step < key_blocks.num_steps; step++) {
    const u32 tile = TileLoader::stage(step);
    const u32 n_block_after_next = key_blocks.n_block(step + 2);

    // Phase 1: S = Q K^T.
    if (!DEFERS_SUMS) loader.begin_qk(step, n_block, next_n_block);
    Scores scores;
    gemm_qk(scores, q, tile);

    // Phase 2: P = softmax(S), rounded to PV's type.
    loader.begin_softmax(n_block);
    Probs probs;
    const bool masked = key_blocks.needs_mask(params, step, n_block);
    softmax.compute_probs(probs, scores, q.scale_log2(), tile, load_header(tile), masked,
                          [&] { return make_tile_mask(params, WorkTile(params, opaque(blockIdx.x)), n_block); });
    fence_operand(probs);

    // Phase 3: O = O x rescale + P V.
    loader.begin_pv(step, next_n_block);
    add_pv(softmax, probs, tile, [&] {
      if (DEFERS_SUMS) loader.begin_qk(step + 1, next_n_block, n_block_after_next);
    });

    n_block = next_n_block;
    next_n_block = n_block_after_next;
  }

  // Arrive at the barriers that the later warpgroups have still to pass.
  for (int phase = loader.warpgroup + 1; phase < WARPGROUPS; phase++)
    named_barrier_sync<THREADS>();
  epilogue(params, WorkTile(params, opaque(blockIdx.x)), softmax);
}
