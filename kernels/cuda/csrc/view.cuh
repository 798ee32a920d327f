// How kernels see tensors and runs of blocks. job.py mirrors this file.
#pragma once
#include "common.cuh"

struct View {
  char* data;
  i64 batch_bytes, head_bytes, token_bytes;
  DEV char* row(int batch, int head, int token) const {
    return data + batch * batch_bytes + head * head_bytes + token * token_bytes;
  }
};

// The token at a position of a regrouped sequence. Without an order, tokens lie as they were given.
DEV int token_at(const View& order, int batch, int head, int position) {
  return order.data ? __ldg((const int*)order.row(batch, head, position)) : position;
}

// The blocks that hold tokens to keep, as ascending ranges. The other blocks are free.
struct Pinned {
  int ranges, total;
  struct { int start, stop; } range[8];

  DEV bool contains(int block) const {
    _Pragma("unroll 1") for (int i = 0; i < ranges; i++)
      if (block < range[i].stop) return block >= range[i].start;
    return false;
  }
  DEV int nth(int n) const {
    int i = 0;
    _Pragma("unroll 1") for (; n >= range[i].stop - range[i].start; i++) n -= range[i].stop - range[i].start;
    return range[i].start + n;
  }
  // With a block's size as `unit`, this counts tokens.
  DEV int nth_free(int n, int unit = 1) const {
    _Pragma("unroll 1") for (int i = 0; i < ranges && n >= range[i].start * unit; i++) n += (range[i].stop - range[i].start) * unit;
    return n;
  }
};
