// What the attention kernels on mma.sync share. Each warpgroup runs one phase behind the one before it.
#pragma once
#include "attention/softmax.cuh"
#include "ptx/sm80.cuh"

constexpr int THREADS = 2 * BLOCK_M;
constexpr int WARPGROUP_THREADS = 128;
constexpr int WARPGROUPS = THREADS / WARPGROUP_THREADS;
static_assert(STAGES == (TURING ? 1 : 2), "STAGES must be 2 on mma.sync, and 1 on Turing");
static_assert(!TURING || WARPGROUPS <= 2, "BLOCK_M must be 64 or 128 on Turing");

// The shuffle tells the compiler that a warp never diverges on this.
DEV int warpgroup_index() { return __shfl_sync(FULL_MASK, threadIdx.x / WARPGROUP_THREADS, 0); }

// Ends a phase of MMAs. The loop never runs, but without a branch here ptxas moves many of them into the next phase.
DEV void barrier_after_mmas(int warpgroup) {
  _Pragma("unroll 1")
  for (int turn = warpgroup; turn < 0; turn++)
    __nanosleep(0);
  named_barrier_sync<THREADS>();
}

// O = O x rescale + P V. `after_mmas` runs before the last sums, which need neither the tile nor the tensor cores.
template <typename AfterMmas>
DEV void add_pv(Softmax& softmax, const Probs& probs, u32 tile, AfterMmas after_mmas) {
  UNROLL
  for (int part = 0; part < PV_PARTS; part++) {
    // Without a barrier, ptxas starts all the parts at once, and spills.
    if (part) __syncwarp();
    TileAcc acc;
    gemm_pv(acc, probs, tile, part);
    if (part == PV_PARTS - 1) after_mmas();
    softmax.rescale_and_accumulate(acc, part);
    fence_operand(softmax.acc_o);
  }
}
