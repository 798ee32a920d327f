// The second pass over K and V: centres, rotates and quantises them into packed tiles (tile.cuh).
// Padding repeats the last key with a count and a value of zero. It then changes neither a row's maximum nor
// its sums, so a COUNTED kernel needs no mask for ragged lengths.
#pragma once
#include "measure.cuh"
#include "rotate.cuh"

DEV float block_max(float x) {
  __shared__ float of_warp[PREPARE_WARPS];
  of_warp[threadIdx.x / 32] = across_lanes<1, 32>(x, Max());
  __syncthreads();
  return across_lanes<1, PREPARE_WARPS>(of_warp[threadIdx.x % PREPARE_WARPS], Max());
}

DEV void pack_keys(const Job& job, const KeyTile& at, const View& k, const View& bias) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  char* tile = job.tile(at.head, at.slot);
  const char* centre_row = (const char*)job.channels_of(at.batch, at.head).k_centre;
  LaneRow rows[2];
  UNROLL for (int r = 0; r < 2; r++) {
    const int key = 16 * warp + lane / 4 + 8 * r;
    rows[r] = load_lane_row(at.mask(bias, key) == MINUS_INFINITY ? centre_row : at.row(k, key), job.row_chunks);
  }
  const LaneRow centre = load_lane_row(centre_row, ROW_CHUNKS);
  float x[2][LANE_CHANNELS];
  rotate(x, rows, &centre);

  const float step = block_max(max_or_nan(int8_step(x[0]), int8_step(x[1]))), inverse = 1.f / step;
  // Channels end up shuffled within a row, exactly as the attention kernels shuffle Q's.
  UNROLL for (int r = 0; r < 2; r++)
    UNROLL for (int core = 0; core < HEAD_DIM / 16; core++)
      ((u32*)(tile + ((2 * warp + r) * (HEAD_DIM / 16) + core) * CORE_BYTES))[lane] = round_to_int8(x[r] + 4 * core, inverse);

  Header& header = *(Header*)(tile + TILE_HEADER);
  if (threadIdx.x == 0) header.k_step = step;
  if (job.tile_bytes == GENERAL_TILE_BYTES) {
    const int key = threadIdx.x % TILE_KEYS;
    const bool has_bias = __syncthreads_or((COUNTED ? at.mask(bias, key) : at.bias(bias, key)) != 0);
    if (threadIdx.x < TILE_KEYS) ((float*)(tile + TILE_BIAS))[key] = at.bias(bias, key);
    if (threadIdx.x == 0) header.has_bias = has_bias;
  }
}

DEV float sum_as_rounded(const u32 (&words)[VALUE_BYTES]) {
  if constexpr (PV == INT8) return sum_of_int8(words[0]);
  else if constexpr (PV != FP16) return sum_of_fp8(words[0]);
  const float2 a = widen_halves(words[0]), b = widen_halves(words[VALUE_BYTES - 1]);
  return (a.x + a.y) + (b.x + b.y);
}

// Transposes V. Keys are ordered as the scores leave the tensor cores, and channels so that each lane of an
// attention kernel ends up with whole chunks of the output (finish in work.cuh). Neither needs a shuffle there.
DEV void pack_values(const Job& job, const KeyTile& at, const View& v, const View& bias, const float* centres) {
  __shared__ float warp_residue[PREPARE_WARPS][HEAD_DIM];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  char* tile = job.tile(at.head, at.slot);
  const float* scales = job.channels_of(at.batch, at.head).v_scale;
  const auto channel_of = [&](int n) { return 8 * (n / 8 * 8 + g / 2 + g % 2 * 4) + n % 8; };
  const auto store = [&](int row_of_cores, const float (&four)[4]) {
    u32 words[VALUE_BYTES];
    round_for_pv(words, four);
    UNROLL for (int i = 0; i < VALUE_BYTES; i++)
      ((u32*)(tile + TILE_V + ((row_of_cores * PREPARE_WARPS + warp) * VALUE_BYTES + i) * CORE_BYTES))[lane] = words[i];
    return sum_as_rounded(words);
  };

  Chunk values[HEAD_DIM / 64][4];
  float counts[4];
  UNROLL for (int i = 0; i < 4; i++) counts[i] = at.bias(bias, 16 * warp + 2 * t + i % 2 + i / 2 * 8) != MINUS_INFINITY;
  const char* rows[4];
  UNROLL for (int i = 0; i < 4; i++) rows[i] = at.row(v, 16 * warp + 2 * t + i % 2 + i / 2 * 8);
  UNROLL for (int i = 0; i < 4; i++)
    UNROLL for (int part = 0; part < HEAD_DIM / 64; part++)
      values[part][i] = load_chunk(rows[i], channel_of(8 * part) / 8, counts[i] ? job.row_chunks : 0);
  if (COUNTED) store(HEAD_DIM / 8, counts);

  float x[HEAD_DIM / 8][4], reach = TOP_VALUE * 0x1p-24f;
  UNROLL for (int n = 0; n < HEAD_DIM / 8; n++) {
    const float centre = __ldg(centres + channel_of(n)), inverse = __fdividef(1.f, __ldg(scales + channel_of(n)));
    UNROLL for (int i = 0; i < 4; i++) {
      x[n][i] = (element(values[n / 8][i], n % 8) - centre) * (inverse * counts[i]);
      reach = fmaxf(reach, fabsf(x[n][i]));
    }
  }
  const float boost = TOP_VALUE / block_max(reach);
  UNROLL for (int n = 0; n < HEAD_DIM / 8; n++) {
    UNROLL for (int i = 0; i < 4; i++) x[n][i] *= boost;
    warp_residue[warp][channel_of(n)] = across_lanes<1, 4>((x[n][0] + x[n][1]) + (x[n][2] + x[n][3]) - store(n, x[n]), Sum());
  }
  __syncthreads();
  if (threadIdx.x < HEAD_DIM) {
    float total = 0;
    UNROLL for (int w = 0; w < PREPARE_WARPS; w++) total += warp_residue[w][threadIdx.x];
    job.residue(at.head, threadIdx.x)[at.slot] = total / boost;
  }
  Header& header = *(Header*)(tile + TILE_HEADER);
  if (threadIdx.x == 0) header.v_octaves = -log2f(boost), header.v_boost = boost;
}

// Two blocks per tile, for K and for V. They run backwards, starting on what measure_tiles left in the cache.
extern "C" __global__ __launch_bounds__(PREPARE_THREADS, (HEAD_DIM == 64 ? 1024 : 512) / PREPARE_THREADS) void pack_tiles(const __grid_constant__ Job job) {
  const KeyTile at(job, (gridDim.x - 1 - blockIdx.x) / 2);
  if (at.left <= 0) return;
  if (blockIdx.x % 2) pack_keys(job, at, job.k, job.key_bias);
  else pack_values(job, at, job.v, job.key_bias, job.channels_of(at.batch, at.head).v_centre);
}

// The offset that the output gets back: V's centre, and the bias that rounding put into V's mean.
extern "C" __global__ __launch_bounds__(PREPARE_THREADS) void find_offsets(const __grid_constant__ Job job) {
  const ChannelIndex at(job);
  float total = 0;
  _Pragma("unroll 4") for (int slot = at.first_slot + threadIdx.x % 32; slot < at.end_slot; slot += 32)
    total += job.residue(at.head, at.channel)[slot];
  Channels& channels = job.channels_of(at.batch, at.head);
  const float bias = across_lanes<1, 32>(total, Sum()) / channels.visible_keys, centre = channels.v_centre[at.channel];
  // Where V was not centred, that bias belongs to its loud tiles alone.
  if (threadIdx.x % 32 == 0) channels.v_offset[at.channel] = centre == 0 ? 0 : fmaf(bias, channels.v_scale[at.channel], centre);
}

// Summaries do not share the keys' rounding bias, so they are centred on the offset that corrects for it.
extern "C" __global__ __launch_bounds__(PREPARE_THREADS) void pack_summaries(const __grid_constant__ Job job) {
  const int key_tiles = ceil_div(job.keys.tokens, TILE_KEYS), number = blockIdx.x / 2 / job.key_heads;
  const int index = number % job.summary_tiles, slot = job.key_span(number / job.summary_tiles).first_unit + key_tiles + index;
  KeyTile at(job, slot * job.key_heads + blockIdx.x / 2 % job.key_heads);
  at.first = index * TILE_KEYS, at.left = key_tiles - at.first, at.order = nullptr;
  if (blockIdx.x % 2) pack_keys(job, at, job.k_summaries, job.summary_bias);
  else pack_values(job, at, job.v_summaries, job.summary_bias, job.channels_of(at.batch, at.head).v_offset);
}
