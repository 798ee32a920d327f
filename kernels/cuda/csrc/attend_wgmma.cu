// Quantised attention on Hopper. A block may stay on its multiprocessor for many query blocks. One warp streams
// packed tiles into a ring of shared memory; each consumer warpgroup takes 64 query rows through them.
// The consumers are not synchronised, so one's softmax overlaps the others' products.
#include "hopper.cuh"
#include "queries.cuh"
#include "work.cuh"

constexpr int CONSUMERS = ROWS / 64;

// Shared memory holds the ring's stages, each a tile and its two barriers, and then the parked queries.
constexpr int STAGE_BYTES = TILE_BYTES + CORE_BYTES;
static_assert(STAGES * STAGE_BYTES + PARKED_BYTES == SHARED_BYTES, "variants.py must agree");

struct Ring {
  u32 tile = shared_start(), stages_left = STAGES, phase = 0;
  DEV u32 filled() const { return tile + TILE_BYTES; }
  DEV u32 emptied() const { return tile + TILE_BYTES + 8; }
  DEV void advance() {
    tile += STAGE_BYTES;
    if (--stages_left == 0) tile -= STAGES * STAGE_BYTES, stages_left = STAGES, phase ^= 1;
  }
};

DEV void produce(const Job& job) {
  Ring ring;
  for (int index = blockIdx.x; index < Work::count(job); index += gridDim.x) {
    const Work work(job, index);
    if (work.is_empty()) continue;
    // The ring runs ahead of the consumers, so these queries are in the cache by the time they are needed.
    _Pragma("unroll 1") for (int row = threadIdx.x % 32; row < ROWS; row += 32)
      for (int chunk = 0; chunk < job.row_chunks; chunk += 8) prefetch(work.query(job, row) + 16 * chunk);

    if (threadIdx.x % 32 == 0) {
      const char* tiles = work.tiles(job);
      const Path path = work.path(job);
      _Pragma("unroll 1") for (int step = 0; step < path.steps; step++) {
        const char* tile = tiles + (i64)path.entry(step) * TILE_BYTES;
        barrier_wait(ring.emptied(), ring.phase ^ 1);
        bulk_load(ring.tile, tile, TILE_BYTES, ring.filled());
        ring.advance();
      }
    }
    __syncwarp();
  }
}

DEV void consume(const Job& job) {
  Ring ring;
  Queries queries;
  for (int index = blockIdx.x; index < Work::count(job); index += gridDim.x) {
    const Work work(job, index);
    if (work.is_empty()) continue;
    const Path path = work.path(job);
    u32 next_entry = path.entry(0);
    queries.park(work.quantise_queries(job, queries.operands));

    Softmax softmax(queries.odd());
    _Pragma("unroll 1") for (int step = 0; step < path.steps; step++) {
      const u32 entry = next_entry;
      next_entry = path.entry(step + 1);
      Scores scores;
      barrier_wait(ring.filled(), ring.phase);
      start_qk(scores, queries.operands, ring.tile);
      const float2 q_octaves = queries.octaves();
      const Header header = load_header(ring.tile);
      products_wait(), pin(scores);

      Weights weights;
      softmax.weigh(weights, scores, q_octaves, ring.tile, header, path.is_masked(entry),
                    [&] { return Work(job, afresh(index)).hidden(job, entry); });

      TileSums sums;
      start_pv(sums, weights, ring.tile);
      products_wait(), pin(sums);
      barrier_arrive(ring.emptied());
      queries.fetch();
      softmax.add(sums);
      ring.advance();
    }
    Work(job, afresh(index)).finish(job, softmax);
  }
}

extern "C" __global__ __launch_bounds__(128 * (CONSUMERS + 1), CONSUMERS == 1 ? 2 : 1) void attend(const __grid_constant__ Job job) {
  if (threadIdx.x == 0) {
    for (Ring ring; ring.phase == 0; ring.advance()) barrier_init(ring.filled(), 1), barrier_init(ring.emptied(), 128 * CONSUMERS);
    publish_to_copy_engine();
  }
  __syncthreads();
  // The shuffle tells the compiler that a warp never splits here.
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0);
  if (warp >= 4 * CONSUMERS) {
    release_registers<CONSUMERS == 3 ? 32 : 40>();
    if (warp == 4 * CONSUMERS) produce(job);
  } else {
    claim_registers<CONSUMERS == 1 ? 216 : CONSUMERS == 2 ? 232 : 160>();
    consume(job);
  }
}
