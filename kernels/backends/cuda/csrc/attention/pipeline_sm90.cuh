// The ring of stages at the start of shared memory, which a producer warp fills and the consumer warpgroups empty.
#pragma once
#include "ptx/sm90.cuh"

// Each stage is its contents, which start with a packed tile, and then its two barriers.
template <int CONTENT_BYTES>
struct StageRing {
  static constexpr int STAGE_BYTES = CONTENT_BYTES + CORE_BYTES;
  static constexpr int BYTES = STAGES * STAGE_BYTES;

  u32 tile = smem_base();
  u32 stages_left = STAGES;
  u32 phase = 0;

  DEV u32 full_barrier() const { return tile + CONTENT_BYTES; }
  DEV u32 empty_barrier() const { return tile + CONTENT_BYTES + 8; }

  DEV void advance() {
    tile += STAGE_BYTES;
    stages_left--;
    if (stages_left == 0) {
      tile -= BYTES;
      stages_left = STAGES;
      phase ^= 1;
    }
  }

  // For the whole CTA, before its warps take their roles.
  DEV static void init(int consumer_threads) {
    if (threadIdx.x == 0) {
      for (StageRing ring; ring.phase == 0; ring.advance()) {
        mbarrier_init(ring.full_barrier(), 1);
        mbarrier_init(ring.empty_barrier(), consumer_threads);
      }
      fence_proxy_async();
    }
    __syncthreads();
  }
};
