// The direction in which a run's sketches vary most, found by one warp on the tensor cores.
#pragma once
#include "ptx/copy.cuh"
#include "regroup/params.cuh"

// Half of a sketch, or of a direction.
DEV int dot_half(const uint4& a, const uint4& b, int sum = 0) {
  return dot_int8x4(a.x, b.x, dot_int8x4(a.y, b.y, dot_int8x4(a.z, b.z, dot_int8x4(a.w, b.w, sum))));
}

// Sketches in shared memory, by halves. The swizzle spreads adjacent ones over the banks.
template <int COUNT>
struct SharedSketches {
  uint4 halves[2 * COUNT];

  DEV uint4& half(int sketch, int i) { return halves[2 * sketch + (i ^ sketch / 4 % 2)]; }

  DEV void load_async(int sketch, int i, const Sketch& source) {
    cp_async_16(smem_address(&half(sketch, i)), (const char*)&source + 16 * i);
  }

  DEV int project(int sketch, const uint4 (&direction)[2]) {
    return dot_half(half(sketch, 0), direction[0], dot_half(half(sketch, 1), direction[1]));
  }
};

// A symmetric matrix of features by features, as accumulators: entry [i][2n + e] is row 8i + g and column 8n + 2t + e.
// Row 8i + g is byte 2g + i % 2 of a sketch's half i / 2.
struct FeatureMatrix {
  float entries[4][8] = {};

  // The bits of the largest entry of the diagonal, with its row in the lowest five.
  DEV u32 largest_diagonal() const {
    const int g = threadIdx.x % 32 / 4;
    u32 largest = 0;
    UNROLL
    for (int i = 0; i < 4; i++) {
      const float entry = fmaxf(g % 2 ? entries[i][2 * i + 1] : entries[i][2 * i], 1e-30f);
      largest = max(largest, (__float_as_uint(entry) & ~31u) | (8 * i + g));
    }
    return redux_max(threadIdx.x % 4 == g / 2 ? largest : 0);
  }

  DEV FeatureMatrix square(float scale) const {
    FeatureMatrix product;
    UNROLL
    for (int half = 0; half < 2; half++) {
      u32 x[8];
      UNROLL
      for (int i = 0; i < 8; i++) {
        const float* pair = entries[i / 2] + 4 * half + i % 2 * 2;
        x[i] = pack_x2(pair[0] * scale, pair[1] * scale);
      }
      UNROLL
      for (int i = 0; i < 4; i += 2) {
        UNROLL
        for (int n = 0; n < 8; n += 2)
          mma_m16n8k16(product.entries[i] + n, product.entries[i + 1] + n, x + 2 * i, x + 2 * i + 2, x[n], x[n + 1]);
      }
    }
    return product;
  }
};

// The sample's covariance, up to a factor. `sketch_of(n)` gives the n-th of `samples` sketches, a multiple of 32.
template <int COUNT, typename SketchOf>
DEV FeatureMatrix covariance(SharedSketches<COUNT>& sketches, int samples, SketchOf sketch_of) {
  static_assert(COUNT * 127 * 127 < 1 << 22, "the sums must fit beside MAGIC");
  constexpr u32 ONES[2] = {0x01010101, 0x01010101};
  // For each half of the rows: four tiles of products, and one of sums.
  u32 acc[2][5][4];
  UNROLL
  for (int i = 0; i < 40; i++)
    acc[i / 20][i / 4 % 5][i % 4] = MAGIC_BITS;
  _Pragma("unroll 1")
  for (int first = 0; first < samples; first += 32) {
    const int sketch = sketch_of(first + threadIdx.x % 32);
    // ldmatrix transposes pairs of bytes, and the permutations take those apart.
    u32 x[2][4];
    UNROLL
    for (int half = 0; half < 2; half++) {
      u32 pairs[4];
      ldmatrix_x4_trans(pairs, &sketches.half(sketch, half));
      UNROLL
      for (int i = 0; i < 4; i++)
        x[half][i] = __byte_perm(pairs[i & 2], pairs[(i & 2) + 1], i % 2 ? 0x7531 : 0x6420);
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
      UNROLL
      for (int n = 0; n < 4; n++) {
        const u32 columns[2] = {x[n / 2][n % 2], x[n / 2][n % 2 + 2]};
        mma_m16n8k32(acc[half][n], x[half], columns);
      }
      mma_m16n8k32(acc[half][4], x[half], ONES);
    }
  }

  const auto total = [&](int i, int n, int e) { return __uint_as_float(acc[i / 2][n][i % 2 * 2 + e]) - MAGIC; };
  const float inv_samples = __fdividef(1.f, samples);
  FeatureMatrix matrix;
  UNROLL
  for (int column = 0; column < 8; column++) {
    const int owner = 4 * (threadIdx.x % 4 * 2 + column % 2);
    const float mean = __shfl_sync(FULL_MASK, total(column / 2, 4, 0) * inv_samples, owner);
    UNROLL
    for (int i = 0; i < 4; i++)
      matrix.entries[i][column] = fmaf(-total(i, 4, 0), mean, total(i, column / 2, column % 2));
  }
  return matrix;
}

// Every row of a high power of the covariance points along it. This takes the longest, and stores it in bytes.
DEV void store_principal_component(uint4 (&direction)[2], FeatureMatrix matrix) {
  static_assert(SQUARINGS <= 3, "SQUARINGS must be at most 3: a normalised matrix's fourth power just fits fp16");
  matrix = matrix.square(__fdividef(1.f, __uint_as_float(matrix.largest_diagonal())));
  UNROLL
  for (int i = 1; i < SQUARINGS; i++)
    matrix = matrix.square(1);
  const u32 largest = matrix.largest_diagonal();
  // No entry is larger than that one, but for rounding.
  const float scale = __fdividef(120.f, __uint_as_float(largest));
  UNROLL
  for (int i = 0; i < 4; i++) {
    if (8 * i + threadIdx.x % 32 / 4 != largest % 32) continue;
    UNROLL
    for (int half = 0; half < 2; half++) {
      const float* own = matrix.entries[i] + 4 * half;
      const float bytes[4] = {own[0], own[2], own[1], own[3]};
      ((u32*)&direction[half])[threadIdx.x % 4] = pack_int8x4(bytes, scale);
    }
  }
}
