// Sparse attention on gathered units, on Hopper. It differs from attention/fwd_sm90_wgmma.cu in its producers, which
// copy a tile piece by piece and mask its summaries. Blocks differ in length, so a persistent CTA asks a counter for
// its next one, and a producer hands it to the consumers with the block's first tile.
#include "attention/load_q.cuh"
#include "attention/pipeline_sm90.cuh"
#include "sparse/epilogue.cuh"

constexpr int THREADS = 128 * (BLOCK_GROUPS + 1);
constexpr int PRODUCER_WARPS = 4;
constexpr int PRODUCER_REGISTERS = 40;
constexpr int CONSUMER_REGISTERS = 232;
static_assert(WGMMA, "WGMMA must be 1: this kernel reads units that were packed for wgmma");

// It takes the place of a tile's header. A block of no steps ends the consumers.
struct __align__(16) StageHeader {
  SparseTile tile;
  int num_steps;
  int first_biased_step;
  float k_scale;
  float top_bias_log2;  // without HAS_MASK the tile's bias holds penalties, which are relative to this
};

// A warp may write for its next block while another still reads this one's, so two of each take turns.
struct __align__(CORE_BYTES) Exchange {
  GroupErrors errors[2];
  int next_index[2];
};

// Shared memory holds the stages, each a tile and its block's tokens; the Exchange; and Q if Q_IN_SMEM.
constexpr int TOKENS_OFFSET = TILE_BYTES_WITH_BIAS;
using Pipeline = StageRing<TOKENS_OFFSET + 4 * BLOCK_M>;
static_assert(Pipeline::BYTES + sizeof(Exchange) + Q_SMEM_BYTES == SMEM_BYTES, "config.py must agree");

template <typename T>
DEV T* in_stage(const Pipeline& pipeline, int offset) {
  return dynamic_smem<T>(pipeline.tile - smem_base() + offset);
}

// The biases of a lane's four keys of one unit, with those masked whose parts are in the list.
struct LaneBias {
  float log2[4];

  DEV void load(const float* unit_bias, u32 entry) {
    const int t = threadIdx.x % 4;
    UNROLL
    for (int i = 0; i < 4; i++) {
      const float bias = __ldg(unit_bias + quad_key(t, i));
      log2[i] = is_masked(entry, quad_key(t, i)) ? MINUS_INFINITY : bias;
    }
  }

  DEV void store(const Pipeline& pipeline) const {
    const int slot = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
#if HAS_MASK
    float2* biases = in_stage<float2>(pipeline, TILE_BIAS_OFFSET + 4 * UNIT * slot) + t;
    biases[0] = {log2[0], log2[1]};
    biases[4] = {log2[2], log2[3]};
#else
    const float top = warp_reduce<1, 32>(fmaxf(fmaxf(fmaxf(log2[0], log2[1]), fmaxf(log2[2], log2[3])), 0), Max());
    float penalties[4];
    UNROLL
    for (int i = 0; i < 4; i++)
      penalties[i] = (top - log2[i]) * PENALTY_UNIT;
    const uint2 pairs = {pack_f16x2(penalties), pack_f16x2(penalties + 2)};
    *in_stage<uint2>(pipeline, TILE_BIAS_OFFSET + penalty_offset(t, 2 * slot)) = pairs;
    if (threadIdx.x % 32 == 0) in_stage<StageHeader>(pipeline, TILE_HEADER_OFFSET)->top_bias_log2 = top;
#endif
  }
};

// Waits for the block's first stage, and writes there what the consumers need to start.
DEV void announce_block(const SparseParams& params, const SparseTile& tile, const UnitList& list,
                        const Pipeline& pipeline) {
  const int lane = threadIdx.x % 32;
  const float k_scale = tile.k_scale(params);
  int tokens[BLOCK_M / 32];
  UNROLL
  for (int i = 0; i < BLOCK_M / 32; i++)
    tokens[i] = tile.token(params, 32 * i + lane);
  // The producers run ahead of the consumers, so these queries and their sample rows are in the cache by the time they
  // are needed.
  UNROLL
  for (int i = 0; i < BLOCK_M / 32; i++) {
    const char* row = params.base.q.row(tile.batch, tile.head, tokens[i]);
    prefetch_l2(row);
    if (params.base.row_chunks > 8) prefetch_l2(row + 128);
  }
  const int group = min(tile.m_block * BLOCK_GROUPS + lane / 16, params.sampled_groups);
  prefetch_l2((const char*)(params.sample_row(tile.head_index(params), group).out + lane % 16 * (HEAD_DIM / 16)));
  mbarrier_wait(pipeline.empty_barrier(), pipeline.phase ^ 1);
  UNROLL
  for (int i = 0; i < BLOCK_M / 32; i++)
    in_stage<int>(pipeline, TOKENS_OFFSET)[32 * i + lane] = tokens[i];
  StageHeader* header = in_stage<StageHeader>(pipeline, TILE_HEADER_OFFSET);
  if (lane == 0) *header = {tile, list.num_steps, list.first_biased_step, k_scale, 0};
}

// Each quad of the warp serves one unit of the tile.
DEV void gather_tile(const SparseParams& params, const PackedUnits& packed, u32 entry, bool is_biased,
                     const Pipeline& pipeline) {
  const int lane = threadIdx.x % 32;
  const int unit = params.unit_of(entry);
  LaneBias bias;
  if (is_biased) bias.load(packed.bias(unit), entry);
  const bool copies_v = lane % 2;
  const int bytes = copies_v ? V_UNIT_BYTES : K_UNIT_BYTES;
  const u32 place = pipeline.tile + copies_v * TILE_V_OFFSET + lane / 4 * bytes;
  const char* source = copies_v ? packed.v(unit) : packed.k(unit);

  mbarrier_wait(pipeline.empty_barrier(), pipeline.phase ^ 1);
  if (is_biased) bias.store(pipeline);
  __syncwarp();
  if (lane == 0) mbarrier_arrive_expect_tx(pipeline.full_barrier(), TILE_HEADER_OFFSET);
  __syncwarp();
  if (lane % 4 < 2) cp_async_bulk(place, source, bytes, pipeline.full_barrier());
}

// A warp takes longer to issue a tile's 16 copies than the consumers take to use it, so four warps take turns.
DEV void produce_block(const SparseParams& params, const SparseTile& tile, Pipeline& pipeline) {
  static_assert(STAGES >= PRODUCER_WARPS, "STAGES must keep a producer from running a whole phase ahead");
  const int warp = warp_index() % PRODUCER_WARPS;
  const PackedUnits packed(params, tile.batch, params.base.key_head(tile.head));
  const UnitList list(params, tile);
  _Pragma("unroll 1")
  for (int step = 0; step < list.num_steps; step++) {
    if (step % PRODUCER_WARPS == warp) {
      const u32 entry = list.entry(step, threadIdx.x % 32 / 4);
      if (step == 0) announce_block(params, tile, list, pipeline);
      gather_tile(params, packed, entry, step >= list.first_biased_step, pipeline);
    }
    pipeline.advance();
  }
}

DEV void producer(const SparseParams& params) {
  const bool is_leader = threadIdx.x == THREADS - 1;
  // With max_error, most launches find every head done.
  const bool has_work = params.any_head([](const HeadState& state) { return !state.skips_sparse; });
  const int count = has_work ? SparseTile::count(params) : 0;

  Pipeline pipeline;
  for (int index = blockIdx.x, turn = 0; index < count; turn ^= 1) {
    const SparseTile tile = SparseTile::at(params, index);
    if (!tile.is_skipped(params)) produce_block(params, tile, pipeline);
    int& next_index = dynamic_smem<Exchange>(Pipeline::BYTES)->next_index[turn];
    if (is_leader) next_index = gridDim.x + atomicAdd(params.work_counters + params.launch, 1);
    named_barrier_sync<32 * PRODUCER_WARPS>();
    index = __shfl_sync(FULL_MASK, next_index, 0);
  }
  if (is_leader) {
    mbarrier_wait(pipeline.empty_barrier(), pipeline.phase ^ 1);
    in_stage<StageHeader>(pipeline, TILE_HEADER_OFFSET)->num_steps = 0;
    mbarrier_arrive(pipeline.full_barrier());
  }
}

// Ends a tile: O = O x rescale + P V.
DEV void accumulate_pv(Softmax& softmax, Probs& probs, Pipeline& pipeline) {
  TileAcc acc;
  issue_gemm_pv(acc, probs, pipeline.tile);
  wgmma_wait();
  fence_operand(acc);
  mbarrier_arrive(pipeline.empty_barrier());
  softmax.rescale_and_accumulate(acc);
  pipeline.advance();
}

#if HAS_MASK
DEV float min_q_scale_log2(float k_scale) { return 0; }

DEV void attend_tiles(Softmax& softmax, QFragment& q, Pipeline& pipeline, const StageHeader& block) {
  _Pragma("unroll 1")
  for (int step = 0; step < block.num_steps; step++) {
    // Step 1: wait for the tile, and S = Q K^T.
    Scores scores;
    mbarrier_wait(pipeline.full_barrier(), pipeline.phase);
    issue_gemm_qk(scores, q.operands, pipeline.tile);
    const float2 scale_log2 = q.scale_log2();
    wgmma_wait();
    fence_operand(scores);

    // Step 2: P = softmax(S), rounded to PV's type.
    Probs probs;
    softmax.compute_probs(probs, scores, scale_log2, pipeline.tile, gathered_header(), step >= block.first_biased_step,
                          [] { return only_the_bias(); });

    // Step 3: P V.
    accumulate_pv(softmax, probs, pipeline);
    q.reload_from_smem();
  }
}
#else
DEV float min_q_scale_log2(float k_scale) { return __fdividef(MIN_PENALISED_SLOPE / (8 * SCORE_UNIT), k_scale); }

// Two warpgroups cannot hide each other's softmax, so each hides its own behind the next tile's Q K^T. The registers
// suffice because a tile's scores wait as pairs.
DEV void attend_tiles(Softmax& softmax, QFragment& q, Pipeline& pipeline, const StageHeader& block) {
  static_assert(!Q_IN_SMEM, "Q_IN_SMEM must be 0: Q is in use throughout");
  const float scale_log2[2] = {q.scale_log2().x, q.scale_log2().y};
  Scores scores;
  ScorePairs pairs;
  Probs probs;
  const auto wait_for_scores = [&] {
    wgmma_wait();
    fence_operand(scores);
    pack_scores(pairs, scores);
    fence_operand(pairs[0]);
    fence_operand(pairs[1]);
  };
  const auto compute_probs = [&](int step) {
    float top_bias_log2 = 0;
    if (step >= block.first_biased_step) {
      top_bias_log2 = in_stage<StageHeader>(pipeline, TILE_HEADER_OFFSET)->top_bias_log2;
      add_penalties(pairs, scale_log2, pipeline.tile + TILE_BIAS_OFFSET);
    }
    const float best = compute_probs_from_bits<false>(probs, pairs, scale_log2, softmax.odd_lane);
    softmax.update_row_ref(best + top_bias_log2, gathered_header());
    fence_operand(probs);
  };

  issue_gemm_qk(scores, q.operands, pipeline.tile);
  wait_for_scores();
  _Pragma("unroll 1")
  for (int step = 0; step < block.num_steps - 1; step++) {
    // Step 1: wait for the next tile, and start its S = Q K^T.
    Pipeline next = pipeline;
    next.advance();
    mbarrier_wait(next.full_barrier(), next.phase);
    issue_gemm_qk(scores, q.operands, next.tile);

    // Step 2: meanwhile, this tile's P = softmax(S). The second wait on the barrier passes at once, but without a
    // branch there ptxas moves the wait for the scores ahead of the softmax.
    compute_probs(step);
    mbarrier_wait(next.full_barrier(), next.phase);
    wait_for_scores();

    // Step 3: this tile's P V.
    accumulate_pv(softmax, probs, pipeline);
  }
  compute_probs(block.num_steps - 1);
  accumulate_pv(softmax, probs, pipeline);
}
#endif

DEV void consumer(const SparseParams& params) {
  Pipeline pipeline;
  QFragment q;
  int errors_set = 0;
  while (true) {
    // Prologue: take the next block, and quantise its Q.
    mbarrier_wait(pipeline.full_barrier(), pipeline.phase);
    const StageHeader header = *in_stage<StageHeader>(pipeline, TILE_HEADER_OFFSET);
    if (header.num_steps == 0) return;
    const int* tokens = in_stage<int>(pipeline, TOKENS_OFFSET) + lane_row();
    const LaneRows rows(params, header.tile, tokens[0], tokens[8]);
    const Correction correction(params, header.tile);
    const float2 q_scale_log2 = load_and_quantise_q(params.base, rows, q.operands, min_q_scale_log2(header.k_scale));
    q.store_to_smem({q_scale_log2.x * header.k_scale, q_scale_log2.y * header.k_scale});
    Softmax softmax(q.is_odd_lane());
    attend_tiles(softmax, q, pipeline, header);

    GroupErrors& errors = dynamic_smem<Exchange>(Pipeline::BYTES)->errors[errors_set];
    sparse_epilogue(params, header.tile, rows, softmax, correction, errors);
    errors_set ^= header.tile.is_routed(params);
  }
}

KERNEL(THREADS, 1)
void sparse_fwd(const __grid_constant__ SparseParams params) {
  wait_for_earlier_kernels();
  Pipeline::init(128 * BLOCK_GROUPS);

  if (warp_index() >= 4 * BLOCK_GROUPS) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    producer(params);
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    consumer(params);
  }
}
