// Quantised attention on Hopper. Each block stays on its multiprocessor and works through query blocks. One warp
// streams packed tiles into a ring of shared memory; each consumer warpgroup takes 64 query rows through them.
// The consumers are not synchronised, so one's softmax overlaps the others' products.
// Compiled with SPARSE, CONSUMERS, STAGES and PARK_QUERIES defined: see variants.py.
#include "hopper.cuh"
#include "softmax.cuh"

constexpr int ROWS = 64 * CONSUMERS;
static_assert(!SPARSE || ROWS == BLOCK_QUERIES, "a route is for one query block");

// Shared memory holds the ring's stages, each a tile and its two barriers, and then the parked queries.
constexpr int STAGE_BYTES = TILE_BYTES + CORE_BYTES, PARKED_ROW_BYTES = 16 * 128 * CONSUMERS;
static_assert(STAGES * STAGE_BYTES + PARK_QUERIES * (HEAD_DIM / 32 + 1) * PARKED_ROW_BYTES == SHARED_BYTES, "variants.py must agree");

DEV u32 shared_start() {
  extern __shared__ __align__(1024) char shared[];
  return __cvta_generic_to_shared(shared);
}

struct Ring {
  u32 tile = shared_start(), stages_left = STAGES, phase = 0;
  DEV u32 filled() const { return tile + TILE_BYTES; }
  DEV u32 emptied() const { return tile + TILE_BYTES + 8; }
  DEV void advance() {
    tile += STAGE_BYTES;
    if (--stages_left == 0) tile -= STAGES * STAGE_BYTES, stages_left = STAGES, phase ^= 1;
  }
};

// A thread's quantised queries. Where there are too few registers to hold them through a tile, they wait in
// shared memory and come back into the registers that the weights have just left.
struct Queries {
  u32 parked = shared_start() + STAGES * STAGE_BYTES + 16 * threadIdx.x;
  u32 operands[HEAD_DIM / 8];
  float2 kept_octaves;

  DEV void park(float2 octaves) {
    kept_octaves = octaves;
    if (!PARK_QUERIES) return;
    const u32 words[4] = {__float_as_uint(octaves.x), __float_as_uint(octaves.y)};
    store_shared(parked, words);
    UNROLL for (int i = 0; i < HEAD_DIM / 32; i++) store_shared(parked + (i + 1) * PARKED_ROW_BYTES, operands + 4 * i);
  }
  DEV void fetch() {
    if (PARK_QUERIES) UNROLL for (int i = 0; i < HEAD_DIM / 32; i++) load_shared(operands + 4 * i, parked + (i + 1) * PARKED_ROW_BYTES);
  }
  DEV float2 octaves() const { return PARK_QUERIES ? float2{load_shared(parked), load_shared(parked + 4)} : kept_octaves; }
  DEV bool odd() const { return parked & 16; }
};

// Query blocks vary fastest, so the blocks that run together share one head's tiles in the L2 cache.
struct Work {
  int batch, head, block;
  DEV Work(const Job& job, int index) {
    const int blocks = (job.queries + ROWS - 1) / ROWS;
    block = index % blocks, head = index / blocks % job.heads, batch = index / blocks / job.heads;
  }
  DEV static int count(const Job& job) { return (job.queries + ROWS - 1) / ROWS * job.heads * job.batch; }
  DEV i64 key_slot(const Job& job) const { return job.key_slot(batch, job.key_head(head)); }
  DEV const char* query(const Job& job, int row) const { return job.q.row(batch, head, min(block * ROWS + row, job.queries - 1)); }
  DEV char* output(const Job& job, int row) const {
    return block * ROWS + row < job.queries ? job.out.row(batch, head, block * ROWS + row) : nullptr;
  }
};

DEV void produce(const Job& job) {
  Ring ring;
  for (int index = blockIdx.x; index < Work::count(job); index += gridDim.x) {
    const Work work(job, index);
    // The ring runs ahead of the consumers, so these queries are in the cache by the time they are needed.
    _Pragma("unroll 1") for (int row = threadIdx.x % 32; row < ROWS; row += 32)
      UNROLL for (int line = 0; line < HEAD_DIM * 2; line += 128) prefetch(work.query(job, row) + line);

    if (threadIdx.x % 32 == 0) {
      const char* tiles = job.tile(work.key_slot(job), 0);
      const auto load = [&](int tile) {
        barrier_wait(ring.emptied(), ring.phase ^ 1);
        bulk_load(ring.tile, tiles + (i64)tile * TILE_BYTES, TILE_BYTES, ring.filled());
        ring.advance();
      };
      if (SPARSE) {
        const u32* route = job.route(work.batch, work.head, work.block);
        _Pragma("unroll 1") for (int word = 0; 32 * word < job.key_tiles; word++)
          for (u32 bits = __ldg(route + word); bits; bits &= bits - 1) load(32 * word + __ffs(bits) - 1);
      }
      _Pragma("unroll 1") for (int tile = SPARSE ? job.key_tiles : 0; tile < job.key_tiles + job.summary_tiles; tile++) load(tile);
    }
    __syncwarp();
  }
}

DEV void consume(const Job& job) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  Ring ring;
  Queries queries;
  queries.parked = __shfl_sync(WHOLE_WARP, queries.parked, threadIdx.x);  // or it is worked out again at every tile
  for (int index = blockIdx.x; index < Work::count(job); index += gridDim.x) {
    {
      const Work work(job, index);
      const LaneRow rows[2] = {load_lane_row(work.query(job, row)), load_lane_row(work.query(job, row + 8))};
      queries.park(quantise_queries(queries.operands, rows, job.scale));
    }

    Softmax softmax;
    _Pragma("unroll 1") for (int step = 0; step < job.kept_tiles + (SPARSE ? job.summary_tiles : 0); step++) {
      u32 scores[64], weights[16];
      barrier_wait(ring.filled(), ring.phase);
      start_qk(scores, queries.operands, ring.tile);
      const float2 q_octaves = queries.octaves();
      const float k_scale = load_shared(ring.tile + TILE_K_SCALE);
      products_wait(), pin(scores);

      const bool is_summary = SPARSE && step >= job.kept_tiles;
      softmax.weigh(weights, scores, q_octaves, k_scale, is_summary ? 7.f : 0.f, queries.odd());
      if (is_summary) {
        const Work work(job, index);
        silence_kept(weights, job.route(work.batch, work.head, work.block) + 4 * (step - job.kept_tiles));
      }

      TileSums sums;
      start_pv(sums, weights, ring.tile);
      products_wait(), pin(sums);
      barrier_arrive_once_per_warp(ring.emptied());
      queries.fetch();
      softmax.add(sums, queries.odd());
      ring.advance();
    }

    asm volatile("" : "+r"(index));  // or the compiler keeps the addresses in registers through the loop
    const Work work(job, index);
    char* const rows[2] = {work.output(job, row), work.output(job, row + 8)};
    softmax.store(rows, job.channels[work.key_slot(job)]);
  }
}

extern "C" __global__ __launch_bounds__(128 * (CONSUMERS + 1), 1) void attend(const __grid_constant__ Job job) {
  if (threadIdx.x == 0) {
    for (Ring ring; ring.phase == 0; ring.advance()) barrier_init(ring.filled(), 1), barrier_init(ring.emptied(), 4 * CONSUMERS);
    publish_to_copy_engine();
  }
  __syncthreads();
  // The shuffle tells the compiler that a warp never splits here.
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  if (warp >= 4 * CONSUMERS) {
    release_registers<CONSUMERS == 2 ? 24 : 32>();
    if (warp == 4 * CONSUMERS) produce(job);
  } else {
    claim_registers<CONSUMERS == 2 ? 240 : 160>();
    consume(job);
  }
}
