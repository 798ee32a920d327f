// Averages each 32 regrouped queries into a centroid, and finds the odd rows: the outliers, which lie farthest from
// their centroids. Routes are chosen for centroids, so these rows are the likeliest to be wrong.
#pragma once
#include "sparse/params.cuh"

static_assert(QUERY_BLOCK == 32 * CENTROIDS && ODD_ROWS == 32, "a lane takes a query, and one slot for an odd row");

// One warp runs this. Slot i keeps the farthest of the queries that come i-th in their centroid, so outliers that the
// sort put side by side get different slots. Two that share a slot hide one another.
struct CentroidFinder {
  static constexpr int ROW_STRIDE = 32 / ROW_CHUNKS;
  const SparseParams& params;
  int batch, head;
  int visible = params.queries.num_visible(batch, head);
  int lane = threadIdx.x % 32;
  // The place whose distance the reduction leaves in this lane.
  int place = lane % ROW_CHUNKS * ROW_STRIDE + lane / ROW_CHUNKS;
  OddRow oddest = {0};

  // Hidden queries have no part in a block that also has others.
  DEV int token(int first) const {
    const int end = first / QUERY_BLOCK * QUERY_BLOCK < visible ? visible : params.queries.routed;
    return token_at(params.base.query_order, batch, head, min(first + lane, end - 1));
  }

  // Of the queries from position `first` on. Lane i gets chunk i % ROW_CHUNKS.
  DEV Chunk average(int first, int own_token) {
    constexpr u32 ONE_OVER_32_X2 = BF16 ? 0x3D003D00 : 0x28002800;
    Chunk chunks[ROW_CHUNKS];
    UNROLL
    for (int i = 0; i < ROW_CHUNKS; i++) {
      const int token = __shfl_sync(FULL_MASK, own_token, i * ROW_STRIDE + lane / ROW_CHUNKS);
      chunks[i] = load_chunk(params.base.q.row(batch, head, token), lane % ROW_CHUNKS, params.base.row_chunks);
    }
    // Sums of 16 bits would lose much of a channel that has a large mean, so they are of four rows only.
    Chunk mean;
    UNROLL
    for (int j = 0; j < 4; j++) {
      float sums[2] = {};
      UNROLL
      for (int i = 0; i < ROW_CHUNKS; i += 4) {
        Chunk part = {};
        UNROLL
        for (int row = i; row < i + 4; row++)
          part.pair[0] = fma_x2(chunks[row].pair[j], ONE_OVER_32_X2, part.pair[0]);
        sums[0] += element(part, 0);
        sums[1] += element(part, 1);
      }
      mean.pair[j] = pack_x2(warp_reduce<ROW_CHUNKS, 32>(sums[0], Sum()), warp_reduce<ROW_CHUNKS, 32>(sums[1], Sum()));
    }

    float distances[ROW_CHUNKS];
    UNROLL
    for (int i = 0; i < ROW_CHUNKS; i++) {
      Chunk squares = {};
      UNROLL
      for (int j = 0; j < 4; j++) {
        const u32 difference = difference_x2(chunks[i].pair[j], mean.pair[j]);
        squares.pair[0] = fma_x2(difference, difference, squares.pair[0]);
      }
      distances[i] = element(squares, 0) + element(squares, 1);
    }
    warp_reduce_scatter<1, ROW_CHUNKS>(distances);
    const OddRow own = OddRow::of(distances[0], __shfl_sync(FULL_MASK, own_token, place));
    if (first + place < visible && distances[0] > 0) oddest.bits = max(oddest.bits, own.bits);
    return mean;
  }

  DEV void offer_odd_rows() const {
    u64* slots = params.odd_rows + params.head_index(batch, head) * ODD_ROWS;
    if (visible >= MIN_QUERIES_FOR_ODD_ROWS) atomicMax(slots + place, oddest.bits);
  }
};
