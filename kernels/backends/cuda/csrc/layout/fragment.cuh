// Rows of 16-bit elements as the tensor cores take them. A warp takes 16 rows: lane 4g + t holds rows g and g + 8,
// and of each the chunks t, t + 4, ... Both operands of an MMA use that order of channels, so it needs no shuffle.
// Throughout the kernels, g and t are the PTX manual's groupID and threadID_in_group, and r picks one of the two rows.
#pragma once
#include "layout/tensor_view.cuh"
#include "ptx/mma.cuh"

constexpr int LANE_CHUNKS = HEAD_DIM / 32;
constexpr int LANE_CHANNELS = HEAD_DIM / 4;

// A lane's quarter of one row.
struct RowFragment {
  Chunk chunk[LANE_CHUNKS];
};

DEV RowFragment load_row_fragment(const char* row, int chunks) {
  RowFragment fragment;
  UNROLL
  for (int i = 0; i < LANE_CHUNKS; i++)
    fragment.chunk[i] = load_chunk(row, 4 * i + threadIdx.x % 4, chunks);
  return fragment;
}

// Of a whole row, which may be in shared memory.
DEV RowFragment row_fragment(const Chunk* row) {
  RowFragment fragment;
  UNROLL
  for (int i = 0; i < LANE_CHUNKS; i++)
    fragment.chunk[i] = row[4 * i + threadIdx.x % 4];
  return fragment;
}

DEV RowFragment pack_row_fragment(const float (&x)[LANE_CHANNELS], float factor) {
  RowFragment fragment;
  UNROLL
  for (int i = 0; i < LANE_CHANNELS; i += 2)
    fragment.chunk[i / 8].pair[i / 2 % 4] = pack_x2(x[i] * factor, x[i + 1] * factor);
  return fragment;
}

// Adds the dot products of the lane's two rows of A with rows 2t and 2t + 1 of B, of the eight that the warp holds.
DEV void add_dot_products(float* c_upper, float* c_lower, const RowFragment (&a)[2], const RowFragment& b) {
  UNROLL
  for (int i = 0; i < LANE_CHUNKS; i++) {
    UNROLL
    for (int pair = 0; pair < 4; pair += 2) {
      mma_m16n8k16(c_upper, c_lower, a[0].chunk[i].pair + pair, a[1].chunk[i].pair + pair, b.chunk[i].pair[pair],
                   b.chunk[i].pair[pair + 1]);
    }
  }
}
