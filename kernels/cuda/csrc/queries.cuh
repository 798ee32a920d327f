// A thread's quantised queries. Where there are too few registers to hold them through a tile, they wait at
// the end of shared memory and come back into the registers that the weights have just left.
#pragma once
#include "common.cuh"

constexpr int PARKED_ROW_BYTES = 16 * 2 * ROWS, PARKED_BYTES = PARK_QUERIES * (HEAD_DIM / 32 + 1) * PARKED_ROW_BYTES;

DEV void load_shared(u32* four, u32 address) {
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3]) : "r"(address) : "memory");
}
DEV void store_shared(u32 address, const u32* four) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};"
               ::"r"(address), "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]) : "memory");
}

struct Queries {
  // The shuffle changes nothing, but keeps the compiler from working this out again at every tile.
  const u32 parked = __shfl_sync(WHOLE_WARP, shared_start() + SHARED_BYTES - PARKED_BYTES + 16 * threadIdx.x, threadIdx.x);
  u32 operands[HEAD_DIM / 8];
  float2 held_octaves;

  DEV void park(float2 octaves) {
    held_octaves = octaves;
    if (!PARK_QUERIES) return;
    const u32 words[4] = {__float_as_uint(octaves.x), __float_as_uint(octaves.y)};
    store_shared(parked, words);
    UNROLL for (int i = 0; i < HEAD_DIM / 32; i++) store_shared(parked + (i + 1) * PARKED_ROW_BYTES, operands + 4 * i);
  }
  DEV void fetch() {
    if (PARK_QUERIES) UNROLL for (int i = 0; i < HEAD_DIM / 32; i++) load_shared(operands + 4 * i, parked + (i + 1) * PARKED_ROW_BYTES);
  }
  DEV float2 octaves() const { return PARK_QUERIES ? load_shared_pair(parked) : held_octaves; }
  DEV bool odd() const { return parked & 16; }
};
