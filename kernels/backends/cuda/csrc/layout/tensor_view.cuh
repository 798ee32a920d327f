// How kernels see tensors and ranges of blocks. params.py mirrors View and Pinned.
#pragma once
#include "ptx/convert.cuh"

// A strided [batch][head][token] tensor of contiguous rows. An absent tensor has null data.
struct View {
  char* data;
  i64 batch_bytes;
  i64 head_bytes;
  i64 token_bytes;

  DEV char* row(int batch, int head, int token) const {
    return data + batch * batch_bytes + head * head_bytes + token * token_bytes;
  }
};

// Eight adjacent 16-bit elements: the unit of every load of Q, K and V and every store of the output.
struct __align__(16) Chunk {
  u32 pair[4];
};
constexpr int ROW_CHUNKS = HEAD_DIM / 8;

// Reads zeros from chunk `chunks` on, which pads a head narrower than HEAD_DIM.
DEV Chunk load_chunk(const char* row, int index, int chunks) {
  const uint4 bits = index < chunks ? __ldg((const uint4*)row + index) : uint4{};
  return {{bits.x, bits.y, bits.z, bits.w}};
}

// The whole CTA copies it, 16 bytes at a time. The L1 cache answers in order, so in a kernel that streams its inputs
// even a hit waits as long as a miss. Shared memory does not.
template <int THREADS, typename T>
DEV void copy_to_smem(T& copy, const T& source) {
  UNROLL
  for (int first = 0; first < sizeof(T) / 16; first += THREADS) {
    const int i = first + threadIdx.x;
    if (i < sizeof(T) / 16) ((uint4*)&copy)[i] = __ldg((const uint4*)&source + i);
  }
}

DEV float element(const Chunk& chunk, int index) {
  const u32 pair = chunk.pair[index / 2];
  if (BF16) return __uint_as_float(index % 2 ? pair & 0xFFFF0000 : pair << 16);
  return index % 2 ? unpack_f16x2(pair).y : unpack_f16x2(pair).x;
}

// The token at a position of a regrouped sequence. Without an order, tokens lie as they were given.
DEV int token_at(const View& order, int batch, int head, int position) {
  return order.data ? __ldg((const int*)order.row(batch, head, position)) : position;
}

// The blocks that sparse attention always computes, as ascending ranges. The other blocks are called free.
struct Pinned {
  int num_ranges;
  int num_blocks;
  struct {
    int start, stop;
  } range[MAX_PINNED_RANGES];

  DEV bool contains(int block) const {
    _Pragma("unroll 1")
    for (int i = 0; i < num_ranges; i++) {
      if (block < range[i].stop) return block >= range[i].start;
    }
    return false;
  }

  DEV int nth(int n) const {
    int i = 0;
    _Pragma("unroll 1")
    for (; n >= range[i].stop - range[i].start; i++)
      n -= range[i].stop - range[i].start;
    return range[i].start + n;
  }

  // With a block's size as `unit`, this counts tokens.
  DEV int nth_free(int n, int unit = 1) const {
    _Pragma("unroll 1")
    for (int i = 0; i < num_ranges && n >= range[i].start * unit; i++)
      n += (range[i].stop - range[i].start) * unit;
    return n;
  }
};
