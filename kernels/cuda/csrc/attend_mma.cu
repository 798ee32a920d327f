// Quantised attention for Ampere, Ada and Blackwell, on mma.sync. It also runs on Hopper, where it is tested.
// Unlike attend_wgmma.cu it has no producer and no ring: two tiles are what fits in an RTX card's shared memory.
// Each warp takes 16 query rows through three phases per tile: scores, softmax, values. Each group of four warps
// runs one phase behind the group before it, so that one's softmax overlaps the others' products.
// The first group does the copying: each part of the next tile, once the last group has left that part's place.
#include "ampere.cuh"
#include "queries.cuh"
#include "work.cuh"

constexpr int THREADS = 2 * ROWS, LEADERS = 128, GROUPS = THREADS / LEADERS;
static_assert(2 * TILE_BYTES + PARKED_BYTES == SHARED_BYTES, "variants.py must agree");

// What each phase reads of a tile.
enum Part { KEYS, HEADER_AND_BIAS, VALUES };

struct Copier {
  const char* tiles;
  int steps;
  // The shuffle tells the compiler that a warp never splits on this.
  const int group = __shfl_sync(WHOLE_WARP, threadIdx.x / LEADERS, 0);

  DEV static u32 stage(int step) { return shared_start() + step % 2 * TILE_BYTES; }

  template <Part PART> DEV void start(int step, u32 entry) const {
    constexpr int BEGIN = PART == KEYS ? 0 : PART == VALUES ? TILE_V : TILE_HEADER;
    constexpr int END = PART == KEYS ? TILE_V : PART == VALUES ? TILE_HEADER : TILE_BYTES;
    const char* source = tiles + (i64)entry * TILE_BYTES + 16 * threadIdx.x;
    const auto copy = [&](int offset) { copy_16_bytes(stage(step) + 16 * threadIdx.x + offset, source + offset); };
    if (group == 0 && step < steps) {
      // A loop, because without a branch here ptxas moves the softmax into the next phase, and spills.
      if constexpr (PART == VALUES)
        _Pragma("unroll 1") for (int offset = BEGIN; offset < END; offset += 2 * 16 * LEADERS) copy(offset), copy(offset + 16 * LEADERS);
      else
        UNROLL for (int offset = BEGIN; offset < END; offset += 16 * LEADERS)
          if (offset + 16 * LEADERS <= END || offset + 16 * threadIdx.x < END) copy(offset);
    }
    commit_copies();
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void attend(const __grid_constant__ Job job) {
  const Work work(job, blockIdx.x);
  if (work.is_empty()) return;
  const Path path = work.path(job);
  const Copier copier = {work.tiles(job), path.steps};
  u32 entry = path.entry(0), next_entry = path.entry(1);
  copier.start<KEYS>(0, entry), copier.start<HEADER_AND_BIAS>(0, entry), copier.start<VALUES>(0, entry);
  Queries queries;
  queries.park(work.quantise_queries(job, queries.operands));

  Softmax softmax(queries.odd());
  for (int phase = 0; phase < copier.group; phase++) meet<THREADS>();
  _Pragma("unroll 1") for (int step = 0; step < path.steps; step++) {
    const u32 tile = Copier::stage(step), entry_after_next = path.entry(step + 2);
    wait_for_all_but_the_latest_copy(), meet<THREADS>();
    copier.start<KEYS>(step + 1, next_entry);
    Scores scores;
    multiply<QueriesByKeys>(scores, queries.operands, tile);

    meet<THREADS>();
    Weights weights;
    softmax.weigh(weights, scores, queries.octaves(), tile, load_header(tile), path.is_masked(entry),
                  [&] { return Work(job, afresh(blockIdx.x)).hidden(job, entry); });

    pin(weights);
    wait_for_all_but_the_latest_copy(), meet<THREADS>();
    copier.start<HEADER_AND_BIAS>(step + 1, next_entry), copier.start<VALUES>(step + 1, next_entry);
    TileSums sums;
    multiply_by_values(sums, weights, tile);
    softmax.add(sums), pin(softmax.output);
    queries.fetch();
    entry = next_entry, next_entry = entry_after_next;
  }
  for (int phase = copier.group + 1; phase < GROUPS; phase++) meet<THREADS>();
  Work(job, afresh(blockIdx.x)).finish(job, softmax);
}
