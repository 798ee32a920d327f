// Rows of 16-bit elements as the tensor cores take them. A warp takes 16 rows: lane 4g + t holds rows g and g + 8,
// and of each the chunks t, t + 4, ... Both sides of a product use that order of channels, so it needs no shuffle.
#pragma once
#include "common.cuh"

constexpr int LANE_CHUNKS = HEAD_DIM / 32, LANE_CHANNELS = HEAD_DIM / 4;

struct LaneRow { Chunk chunk[LANE_CHUNKS]; };

DEV LaneRow load_lane_row(const char* row, int chunks) {
  LaneRow loaded;
  UNROLL for (int i = 0; i < LANE_CHUNKS; i++) loaded.chunk[i] = load_chunk(row, 4 * i + threadIdx.x % 4, chunks);
  return loaded;
}

// Adds eight columns of (16 x 16 rows) x (16 x 16 matrix) to upper[0..1] and lower[0..1].
DEV void multiply_16(float* upper, float* lower, const u32* upper_pairs, const u32* lower_pairs, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(upper_pairs[0]), "r"(lower_pairs[0]), "r"(upper_pairs[1]), "r"(lower_pairs[1]), "r"(b0), "r"(b1));
}

// Adds the lane's two rows' dot products with the `other` rows 2t and 2t + 1, of the eight that the warp holds.
DEV void add_dot_products(float* upper, float* lower, const LaneRow (&rows)[2], const LaneRow& other) {
  UNROLL for (int i = 0; i < LANE_CHUNKS; i++)
    UNROLL for (int pair = 0; pair < 4; pair += 2)
      multiply_16(upper, lower, rows[0].chunk[i].pair + pair, rows[1].chunk[i].pair + pair, other.chunk[i].pair[pair],
                  other.chunk[i].pair[pair + 1]);
}
