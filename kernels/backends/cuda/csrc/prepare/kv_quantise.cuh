// The second pass over K and V: subtracts their means, rotates K, and quantises both into packed tiles
// (layout/kv_tile.cuh). Padding repeats the last key, with zero for its value and for its one. It then changes neither
// a row's maximum nor its sums, so a kernel with ONES_IN_TILE needs no mask for ragged lengths.
#pragma once
#include "layout/hadamard.cuh"
#include "prepare/kv_stats.cuh"

DEV float block_reduce_max(float x) {
  __shared__ float warp_max[PREPARE_WARPS];
  warp_max[threadIdx.x / 32] = warp_reduce<1, 32>(x, Max());
  __syncthreads();
  return warp_reduce<1, PREPARE_WARPS>(warp_max[threadIdx.x % PREPARE_WARPS], Max());
}

DEV void quantise_k(const Params& params, const KeyTile& tile, const View& k, const View& bias) {
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  char* packed = params.tile(tile.head, tile.slot);

  // A masked key reads as the mean, and so becomes zeros.
  const char* mean_row = (const char*)params.channel_stats_of(tile.batch, tile.head).k_mean;
  RowFragment rows[2];
  UNROLL
  for (int r = 0; r < 2; r++) {
    const int key = 16 * warp + lane / 4 + 8 * r;
    rows[r] = load_row_fragment(tile.token_bias(bias, key) == MINUS_INFINITY ? mean_row : tile.row(k, key),
                                params.row_chunks);
  }
  const RowFragment mean = load_row_fragment(mean_row, ROW_CHUNKS);
  float x[2][LANE_CHANNELS];
  hadamard_rotate(x, rows, &mean);

  const float k_scale = block_reduce_max(max_or_nan(int8_scale(x[0]), int8_scale(x[1])));
  const float inv_scale = 1.f / k_scale;
  // Channels end up permuted within a row, exactly as the attention kernels permute Q's.
  UNROLL
  for (int r = 0; r < 2; r++) {
    UNROLL
    for (int core = 0; core < HEAD_DIM / 16; core++) {
      ((u32*)(packed + ((2 * warp + r) * (HEAD_DIM / 16) + core) * CORE_BYTES))[lane] =
          pack_int8x4(x[r] + 4 * core, inv_scale);
    }
  }

  TileHeader& header = *(TileHeader*)(packed + TILE_HEADER_OFFSET);
  if (threadIdx.x == 0) header.k_scale = k_scale;
  if (params.tile_bytes == TILE_BYTES_WITH_BIAS) {
    const int key = threadIdx.x % BLOCK_N;
    const bool has_bias =
        __syncthreads_or((ONES_IN_TILE ? tile.token_bias(bias, key) : tile.padded_bias(bias, key)) != 0);
    if (threadIdx.x < BLOCK_N) ((float*)(packed + TILE_BIAS_OFFSET))[key] = tile.padded_bias(bias, key);
    if (threadIdx.x == 0) header.has_bias = has_bias;
  }
}

// The sum of the four values that pack_pv_operand rounded.
DEV float sum_pv_operand(const u32 (&words)[V_BYTES]) {
  if constexpr (PV == PV_INT8) {
    return dot_int8x4(words[0], 0x01010101);
  } else if constexpr (PV_IS_FP16) {
    const float2 a = unpack_f16x2(words[0]);
    const float2 b = unpack_f16x2(words[V_BYTES - 1]);
    return (a.x + a.y) + (b.x + b.y);
  } else {
    return sum_e4m3x4(words[0]);
  }
}

// Whether most of the tile's tokens are far smaller than its largest value. If so, this shifts the lane's four up, and
// stores the shifts (layout/kv_tile.cuh).
DEV bool shift_uneven_tokens(float (&x)[HEAD_DIM / 8][4], float (&amax)[4], float tile_amax, const float (&visible)[4],
                             char* packed) {
  const int g = threadIdx.x % 32 / 4;
  UNROLL
  for (int i = 0; i < 4; i++)
    amax[i] = warp_reduce<4, 32>(amax[i], Max());
  // Each token has two lanes to vote for it. That of a hidden one abstains, by voting both ways.
  const float own_amax = g % 2 ? (g & 2 ? amax[3] : amax[1]) : (g & 2 ? amax[2] : amax[0]);
  const bool is_visible = g % 2 ? (g & 2 ? visible[3] : visible[1]) : (g & 2 ? visible[2] : visible[0]);
  const bool is_small = is_visible ? own_amax * UNEVEN_RATIO < tile_amax : g < 4;
  if (__syncthreads_count(is_small) <= PREPARE_THREADS / 2) return false;

  u32 shifts = 0;
  UNROLL
  for (int i = 0; i < 4; i++) {
    const int shift = min((int)(__float_as_uint(tile_amax) - __float_as_uint(amax[i])) >> 23, MAX_TOKEN_SHIFT);
    shifts |= (visible[i] ? shift : PADDING_SHIFT) << 4 * i;
    UNROLL
    for (int n = 0; n < HEAD_DIM / 8; n++)
      x[n][i] *= 1 << shift;
  }
  if (g == 0) ((u16*)(packed + TILE_SHIFTS_OFFSET))[threadIdx.x % 4 * 8 + threadIdx.x / 32] = shifts;
  return true;
}

// Transposes V. Keys are ordered as the scores leave the tensor cores, and channels so that each lane of an
// attention kernel ends up with whole chunks of the output (attention/epilogue.cuh). Neither needs a shuffle there.
DEV void quantise_v(const Params& params, const KeyTile& tile, const View& v, const View& bias, const float* means) {
  __shared__ float warp_rounding_error[PREPARE_WARPS][HEAD_DIM];
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int g = lane / 4;
  const int t = lane % 4;
  char* packed = params.tile(tile.head, tile.slot);
  const float* scales = params.channel_stats_of(tile.batch, tile.head).v_scale;
  const auto channel_of = [&](int n) { return v_channel(n, g); };
  // Stores four keys' values in the n-th row of core matrices, and returns their sum as rounded.
  const auto store = [&](int n, const float (&four)[4]) {
    u32 words[V_BYTES];
    pack_pv_operand(words, four);
    store_v_operand(packed + TILE_V_OFFSET + warp * V_BYTES * VLayout::K_STRIDE, n, words);
    return sum_pv_operand(words);
  };

  // Load the lane's four keys. `visible` is 1 or 0, and also fills the tile's rows of ones.
  Chunk values[HEAD_DIM / 64][4];
  float visible[4];
  UNROLL
  for (int i = 0; i < 4; i++)
    visible[i] = tile.padded_bias(bias, UNIT * warp + quad_key(t, i)) != MINUS_INFINITY;
  const char* rows[4];
  UNROLL
  for (int i = 0; i < 4; i++)
    rows[i] = tile.row(v, UNIT * warp + quad_key(t, i));
  UNROLL
  for (int i = 0; i < 4; i++) {
    UNROLL
    for (int part = 0; part < HEAD_DIM / 64; part++)
      values[part][i] = load_chunk(rows[i], channel_of(8 * part) / 8, visible[i] ? params.row_chunks : 0);
  }
  if (ONES_IN_TILE) store(HEAD_DIM / 8, visible);

  // Scale by channel.
  float x[HEAD_DIM / 8][4];
  float amax[4] = {V_MAX * 0x1p-24f};
  UNROLL
  for (int n = 0; n < HEAD_DIM / 8; n++) {
    const float mean = __ldg(means + channel_of(n));
    const float inv_scale = __fdividef(1.f, __ldg(scales + channel_of(n)));
    UNROLL
    for (int i = 0; i < 4; i++) {
      x[n][i] = (element(values[n / 8][i], n % 8) - mean) * (inv_scale * visible[i]);
      amax[i] = fmaxf(amax[i], fabsf(x[n][i]));
    }
  }

  // Scale by tile and perhaps by token, store, and measure what rounding took from each channel's sum.
  const float tile_amax = block_reduce_max(fmaxf(fmaxf(amax[0], amax[1]), fmaxf(amax[2], amax[3])));
  const float tile_inv_scale = V_MAX / tile_amax;
  const bool is_uneven = SCALES_TOKENS && shift_uneven_tokens(x, amax, tile_amax, visible, packed);
  // An outlier's error is given back to every query, even those that ignore it, so its tile's is left out.
  const bool counts_error = !is_uneven && tile_amax <= 2 * V_MAX;
  UNROLL
  for (int n = 0; n < HEAD_DIM / 8; n++) {
    UNROLL
    for (int i = 0; i < 4; i++)
      x[n][i] *= tile_inv_scale;
    const float exact_sum = (x[n][0] + x[n][1]) + (x[n][2] + x[n][3]);
    const float rounded_sum = store(n, x[n]);
    warp_rounding_error[warp][channel_of(n)] = warp_reduce<1, 4>(exact_sum - rounded_sum, Sum());
  }
  __syncthreads();
  UNROLL
  for (int first = 0; first < HEAD_DIM; first += PREPARE_THREADS) {
    const int channel = first + threadIdx.x;
    if (channel >= HEAD_DIM) break;
    float error = 0;
    UNROLL
    for (int w = 0; w < PREPARE_WARPS; w++)
      error += warp_rounding_error[w][channel];
    params.v_rounding_error_of(tile.head, channel)[tile.slot] = counts_error ? error / tile_inv_scale : 0;
  }

  TileHeader& header = *(TileHeader*)(packed + TILE_HEADER_OFFSET);
  if (threadIdx.x == 0) {
    header.v_scale_log2 = -log2f(tile_inv_scale);
    header.v_tile_inv_scale = is_uneven ? -tile_inv_scale : tile_inv_scale;
  }
}

constexpr int QUANTISE_CTAS_PER_SM = 1024 / (HEAD_DIM / 64) / PREPARE_THREADS;

// Two CTAs per tile, for K and for V. They run backwards, starting on what kv_tile_stats left in the cache.
KERNEL(PREPARE_THREADS, QUANTISE_CTAS_PER_SM)
void quantise_kv(const __grid_constant__ Params params) {
  wait_for_earlier_kernels();
  const KeyTile tile(params, (gridDim.x - 1 - blockIdx.x) / 2);
  if (tile.remaining <= 0) return;
  if (blockIdx.x % 2) {
    quantise_k(params, tile, params.k, params.key_bias);
  } else {
    quantise_v(params, tile, params.v, params.key_bias, params.channel_stats_of(tile.batch, tile.head).v_mean);
  }
}

// The offset that the output gets back: V's mean, and the error that rounding put into it.
KERNEL(PREPARE_THREADS)
void compute_v_offsets(const __grid_constant__ Params params) {
  wait_for_earlier_kernels();
  const ChannelIndex at(params);
  float error = 0;
  _Pragma("unroll 4")
  for (int slot = at.first_slot + threadIdx.x % 32; slot < at.end_slot; slot += 32)
    error += params.v_rounding_error_of(at.head, at.channel)[slot];
  ChannelStats& stats = params.channel_stats_of(at.batch, at.head);
  // Without a mask, the statistics may have counted only a sample of the keys.
  const float keys = params.key_bias.data ? stats.visible_keys : max(at.seqlen, 1);
  const float mean_error = warp_reduce<1, 32>(error, Sum()) / keys;
  const float mean = stats.v_mean[at.channel];
  // Where V's mean was not subtracted, that error belongs to its tiles of large values alone.
  if (threadIdx.x % 32 == 0) {
    stats.v_offset[at.channel] = mean == 0 ? 0 : fmaf(mean_error, stats.v_scale[at.channel], mean);
  }
}

#if HEAD_DIM <= 128
// Summaries do not share the keys' rounding error, so they are centred on the offset that corrects for it.
KERNEL(PREPARE_THREADS)
void quantise_summaries(const __grid_constant__ Params params) {
  wait_for_earlier_kernels();
  const int key_tiles = ceil_div(params.keys.tokens, BLOCK_N);
  const int index = blockIdx.x / 2 / params.key_heads;
  const int summary_tile = index % params.summary_tiles;
  const int slot = params.key_seq(index / params.summary_tiles).first_block + key_tiles + summary_tile;
  KeyTile tile(params, slot * params.key_heads + blockIdx.x / 2 % params.key_heads);
  tile.first = summary_tile * BLOCK_N;
  tile.remaining = key_tiles - tile.first;
  tile.order = nullptr;
  if (blockIdx.x % 2) {
    quantise_k(params, tile, params.k_summaries, params.summary_bias);
  } else {
    quantise_v(params, tile, params.v_summaries, params.summary_bias,
               params.channel_stats_of(tile.batch, tile.head).v_offset);
  }
}
#endif
