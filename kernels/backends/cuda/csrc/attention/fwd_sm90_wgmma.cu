// Quantised attention on Hopper: warp-specialised, and persistent if the grid is smaller than the work. One producer
// warp streams packed tiles through a pipeline in shared memory; each consumer warpgroup takes 64 query rows.
// The consumers are not synchronised, so one's softmax overlaps the others' MMAs.
#include "attention/epilogue.cuh"
#include "attention/load_q.cuh"
#include "attention/pipeline_sm90.cuh"

constexpr int CONSUMERS = BLOCK_M / 64;
constexpr int THREADS = 128 * (CONSUMERS + 1);
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : 40;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 1 ? 216 : CONSUMERS == 2 ? 232 : 160;
static_assert(CTAS_PER_SM * 128 * (PRODUCER_REGISTERS + CONSUMERS * CONSUMER_REGISTERS) <= 65536,
              "CTAS_PER_SM must leave each warpgroup its registers, or the consumers wait for ever");

// Shared memory holds the pipeline's stages, and then Q if Q_IN_SMEM.
using Pipeline = StageRing<TILE_BYTES>;
static_assert(WGMMA, "WGMMA must be 1: this kernel reads tiles that were packed for wgmma");
static_assert(Pipeline::BYTES + Q_SMEM_BYTES == SMEM_BYTES, "config.py must agree");

DEV void producer(const Params& params) {
  Pipeline pipeline;
  for (int index = blockIdx.x; index < WorkTile::count(params); index += gridDim.x) {
    const WorkTile work(params, index);
    if (work.is_empty(params)) continue;

    // The producer runs ahead of the consumers, so these queries are in the cache by the time they are needed.
    _Pragma("unroll 1")
    for (int row = threadIdx.x % 32; row < BLOCK_M; row += 32) {
      for (int chunk = 0; chunk < params.row_chunks; chunk += 8)
        prefetch_l2(work.q_row(params, row) + 16 * chunk);
    }

    // One lane loads each tile as soon as a stage is empty.
    if (threadIdx.x % 32 == 0) {
      const char* tiles = work.kv_tiles(params);
      const KeyBlockList key_blocks = work.key_blocks(params);
      _Pragma("unroll 1")
      for (int step = 0; step < key_blocks.num_steps; step++) {
        const char* tile = tiles + (i64)key_blocks.n_block(step) * TILE_STRIDE;
        mbarrier_wait(pipeline.empty_barrier(), pipeline.phase ^ 1);
        mbarrier_arrive_expect_tx(pipeline.full_barrier(), TILE_BYTES);
        cp_async_bulk(pipeline.tile, tile, TILE_BYTES, pipeline.full_barrier());
        pipeline.advance();
      }
    }
    __syncwarp();
  }
}

DEV void consumer(const Params& params) {
  Pipeline pipeline;
  QFragment q;
  for (int index = blockIdx.x; index < WorkTile::count(params); index += gridDim.x) {
    const WorkTile work(params, index);
    if (work.is_empty(params)) continue;

    // Prologue: quantise Q.
    const KeyBlockList key_blocks = work.key_blocks(params);
    u32 next_n_block = key_blocks.n_block(0);
    q.store_to_smem(load_and_quantise_q(params, work, q.operands));
    Softmax softmax(q.is_odd_lane());

    _Pragma("unroll 1")
    for (int step = 0; step < key_blocks.num_steps; step++) {
      const u32 n_block = next_n_block;
      next_n_block = key_blocks.n_block(step + 1);

      // Step 1: wait for the tile, and S = Q K^T. The scales are read while the MMA runs.
      Scores scores;
      mbarrier_wait(pipeline.full_barrier(), pipeline.phase);
      if (PV_PARTS > 1) q.reload_from_smem();
      issue_gemm_qk(scores, q.operands, pipeline.tile);
      const float2 q_scale_log2 = q.scale_log2();
      const TileHeader header = load_header(pipeline.tile);
      wgmma_wait();
      fence_operand(scores);

      // Step 2: P = softmax(S), rounded to PV's type.
      Probs probs;
      const bool masked = key_blocks.needs_mask(params, step, n_block);
      softmax.compute_probs(probs, scores, q_scale_log2, pipeline.tile, header, masked,
                            [&] { return make_tile_mask(params, WorkTile(params, opaque(index)), n_block); });

      UNROLL
      for (int part = 0; part < PV_PARTS; part++) {
        // Step 3: P V, and release the stage.
        TileAcc acc;
        issue_gemm_pv(acc, probs, pipeline.tile, part);
        wgmma_wait();
        fence_operand(acc);
        if (part == PV_PARTS - 1) mbarrier_arrive(pipeline.empty_barrier());

        // Step 4: O = O x rescale + P V. A wide head has no registers for Q until the next tile.
        if (PV_PARTS == 1) q.reload_from_smem();
        softmax.rescale_and_accumulate(acc, part);
        if (PV_PARTS > 1) fence_operand(softmax.acc_o);
      }
      pipeline.advance();
    }
    epilogue(params, WorkTile(params, opaque(index)), softmax);
  }
}

KERNEL(THREADS, CTAS_PER_SM)
void attention_fwd(const __grid_constant__ Params params) {
  wait_for_earlier_kernels();
  Pipeline::init(128 * CONSUMERS);

  const int warp = warp_index();
  if (warp >= 4 * CONSUMERS) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (warp == 4 * CONSUMERS) producer(params);
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    consumer(params);
  }
}
