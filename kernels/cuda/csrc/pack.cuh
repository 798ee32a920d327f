// The second pass over K and V: centres, rotates and quantises them into packed tiles (job.cuh).
// Padding repeats the last key with a count and a value of zero. It then changes neither a row's maximum nor
// its sums, and the attention kernels need no mask for ragged lengths.
#pragma once
#include "measure.cuh"
#include "rotate.cuh"

DEV u32 round_to_fp8(const float* four) {
  u32 bytes;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h};}"
      : "=r"(bytes) : "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
  return bytes;
}

DEV float sum_of_fp8(u32 bytes) {
  u32 low, high;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h;}"
      : "=r"(low), "=r"(high) : "r"(bytes));
  const float2 a = widen_halves(low), b = widen_halves(high);
  return (a.x + a.y) + (b.x + b.y);
}

// The tokens of one tile: real keys, or summaries that each stand for a key tile.
struct Tokens {
  const char* first;
  i64 token_bytes;
  int last;          // counted from this tile's first token; may lie in a later tile
  float last_count;  // the summary of a ragged key tile weighs less than the others

  DEV Tokens(const View& view, const TileIndex& at, int tokens, float last_count = 1)
      : first(view.row(at.batch, at.head, at.tile * TILE_KEYS)), token_bytes(view.token_bytes),
        last(tokens - 1 - at.tile * TILE_KEYS), last_count(last_count) {}
  DEV const char* row(int index) const { return first + min(index, last) * token_bytes; }
  DEV float count(int index) const { return index < last ? 1.f : index == last ? last_count : 0.f; }
};

DEV void pack_keys(const Tokens& tokens, const Channels& channels, char* tile) {
  __shared__ float warp_step[PREPARE_WARPS];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, key = 16 * warp + lane / 4;
  const LaneRow rows[2] = {load_lane_row(tokens.row(key)), load_lane_row(tokens.row(key + 8))};
  const LaneRow centre = load_lane_row((const char*)channels.k_centre);
  float x[2][LANE_CHANNELS];
  rotate(x, rows, &centre);

  warp_step[warp] = across_lanes<1, 32>(max_or_nan(int8_step(x[0]), int8_step(x[1])), Max());
  __syncthreads();
  const float step = across_lanes<1, PREPARE_WARPS>(warp_step[lane % PREPARE_WARPS], Max()), inverse = 1.f / step;
  if (threadIdx.x == 0) *(float*)(tile + TILE_K_SCALE) = step;
  // Channels end up shuffled within a row, exactly as the attention kernels shuffle Q's.
  UNROLL for (int r = 0; r < 2; r++)
    UNROLL for (int core = 0; core < HEAD_DIM / 16; core++)
      ((u32*)(tile + ((2 * warp + r) * (HEAD_DIM / 16) + core) * CORE_BYTES))[lane] = round_to_int8(x[r] + 4 * core, inverse);
}

// Transposes V. Keys are ordered as the scores leave the tensor cores, and channels so that each lane of the
// attention kernel ends up with whole chunks of the output (Softmax::store). Neither needs a shuffle there.
DEV void pack_values(const Tokens& tokens, const float* centres, const float* scales, char* tile,
                     float* residues = nullptr, i64 residue_stride = 0) {
  __shared__ float warp_residue[PREPARE_WARPS][HEAD_DIM];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const auto word = [&](int offset, int row_of_cores) -> u32& {
    return ((u32*)(tile + offset + (row_of_cores * PREPARE_WARPS + warp) * CORE_BYTES))[lane];
  };
  const auto chunk_of = [&](int part) { return 8 * part + g / 2 + g % 2 * 4; };

  Chunk values[HEAD_DIM / 64][4];
  float counts[4];
  UNROLL for (int i = 0; i < 4; i++) {
    const int key = 16 * warp + 2 * t + i % 2 + i / 2 * 8;
    counts[i] = tokens.count(key);
    UNROLL for (int part = 0; part < HEAD_DIM / 64; part++) values[part][i] = load_chunk(tokens.row(key), chunk_of(part));
  }
  word(TILE_COUNTS, 0) = round_to_fp8(counts);
  UNROLL for (int part = 0; part < HEAD_DIM / 64; part++)
    UNROLL for (int j = 0; j < 8; j++) {
      const int channel = 8 * chunk_of(part) + j;
      const float centre = __ldg(centres + channel), inverse = __fdividef(1.f, __ldg(scales + channel));
      float x[4];
      UNROLL for (int i = 0; i < 4; i++) x[i] = (element(values[part][i], j) - centre) * (inverse * counts[i]);
      const u32 bytes = word(TILE_V, 8 * part + j) = round_to_fp8(x);
      warp_residue[warp][channel] = across_lanes<1, 4>((x[0] + x[1]) + (x[2] + x[3]) - sum_of_fp8(bytes), Sum());
    }
  __syncthreads();
  if (residues && threadIdx.x < HEAD_DIM) {
    float total = 0;
    UNROLL for (int w = 0; w < PREPARE_WARPS; w++) total += warp_residue[w][threadIdx.x];
    residues[threadIdx.x * residue_stride] = total;
  }
}

// Two blocks per tile, for K and for V. They run backwards, starting on what measure_tiles left in the cache.
extern "C" __global__ __launch_bounds__(PREPARE_THREADS, 3) void pack_tiles(const __grid_constant__ Job job) {
  const TileIndex at(job, (gridDim.x - 1 - blockIdx.x) / 2, job.key_tiles);
  const i64 slot = job.key_slot(at.batch, at.head);
  const Channels& channels = job.channels[slot];
  char* tile = job.tile(slot, at.tile);
  if (blockIdx.x % 2) return pack_keys(Tokens(job.k, at, job.keys), channels, tile);
  pack_values(Tokens(job.v, at, job.keys), channels.v_centre, channels.v_scale, tile, job.residue(slot, 0) + at.tile, job.key_tiles);
}

// The offset that the output gets back: V's centre, and the bias that rounding put into V's mean.
extern "C" __global__ __launch_bounds__(PREPARE_THREADS) void find_offsets(const __grid_constant__ Job job) {
  const ChannelIndex at;
  float total = 0;
  _Pragma("unroll 4") for (int tile = threadIdx.x % 32; tile < job.key_tiles; tile += 32)
    total += job.residue(at.slot, at.channel)[tile];
  const float bias = across_lanes<1, 32>(total, Sum()) / job.keys;
  Channels& channels = job.channels[at.slot];
  if (threadIdx.x % 32 == 0) channels.v_offset[at.channel] = fmaf(bias, channels.v_scale[at.channel], channels.v_centre[at.channel]);
}

// Summaries do not share the keys' rounding bias, so they are centred on the offset that corrects for it.
extern "C" __global__ __launch_bounds__(PREPARE_THREADS) void pack_summaries(const __grid_constant__ Job job) {
  const TileIndex at(job, blockIdx.x / 2, job.summary_tiles);
  const i64 slot = job.key_slot(at.batch, at.head);
  const Channels& channels = job.channels[slot];
  char* tile = job.tile(slot, job.key_tiles + at.tile);
  if (blockIdx.x % 2) return pack_keys(Tokens(job.k_summaries, at, job.key_tiles), channels, tile);
  const float share[4] = {job.keys_in(job.key_tiles - 1) * (1.f / TILE_KEYS)};
  pack_values(Tokens(job.v_summaries, at, job.key_tiles, sum_of_fp8(round_to_fp8(share))), channels.v_offset, channels.v_scale, tile);
}
