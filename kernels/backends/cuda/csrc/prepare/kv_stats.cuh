// The first pass over K and V: each tile's means and V's range, then each head's means and scales.
// Masked keys take no part, nor do the values of outliers. Sums run in a fixed order, so results repeat bit for bit.
#pragma once
#include "layout/params.cuh"

static_assert(PREPARE_THREADS == 2 * BLOCK_N, "PREPARE_THREADS must give each warp 16 keys");
constexpr int PREPARE_WARPS = PREPARE_THREADS / 32;

// A CTA's tile of keys. Heads vary fastest, as they do in most models' memory.
struct KeyTile {
  int batch;
  int head;
  int slot;          // among the tiles of the whole batch
  int n_block;       // among the tiles of its sequence
  int first;         // its first position
  int remaining;     // the positions from there to the end of the sequence
  const int* order;  // the token at each position, if they were regrouped

  DEV KeyTile(const Params& params, int index) : head(index % params.key_heads), slot(index / params.key_heads) {
    batch = params.keys.batch_of(slot, BLOCK_N, params.summary_tiles);
    const SeqInfo seq = params.key_seq(batch);
    n_block = slot - seq.first_block;
    first = seq.start + n_block * BLOCK_N;
    remaining = n_block < 0 ? 0 : seq.length - n_block * BLOCK_N;
    order = params.key_order.data ? (const int*)params.key_order.row(batch, head, 0) : nullptr;
  }

  // Padding repeats the last key.
  DEV int token(int key) const {
    const int position = first + min(key, remaining - 1);
    return order ? __ldg(order + position) : position;
  }

  DEV const char* row(const View& view, int key) const { return view.row(batch, head, token(key)); }

  // The first gives padding the last key's bias, and the second masks it.
  DEV float token_bias(const View& bias, int key) const {
    return bias.data ? __ldg((const float*)row(bias, key)) : 0.f;
  }
  DEV float padded_bias(const View& bias, int key) const {
    return key < remaining ? token_bias(bias, key) : MINUS_INFINITY;
  }
};

// Of the thread's rows, a bit for each whose value is an outlier. Each warp's rows are spread over the tile, so the
// smallest of the warps' largest values is a usual one.
template <int ROWS>
DEV u32 find_outliers(const Chunk (&v)[ROWS], float& usual_largest) {
  __shared__ u32 warp_largest[PREPARE_WARPS];
  // As integers, magnitudes sort as they do as floats, with infinity and NaN last.
  u32 largest[ROWS];
  u32 own_largest = 0;
  UNROLL
  for (int r = 0; r < ROWS; r++) {
    u32 both = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
      both = max_x2(both, v[r].pair[i] & 0x7FFF7FFF);
    largest[r] = max(both >> 16, both & 0xFFFF);
    own_largest = max(own_largest, largest[r]);
  }
  warp_largest[threadIdx.x / 32] = redux_max(own_largest);
  __syncthreads();

  // Subtracting one puts warps that have only zeros last.
  const u32 of_warp = warp_largest[threadIdx.x % PREPARE_WARPS];
  const float usual = element({{redux_min(of_warp - 1) + 1}}, 0);
  if (threadIdx.x == 0) usual_largest = usual;
  const float limit = OUTLIER_RATIO * usual;
  const float largest_of_all = element({{redux_max(of_warp)}}, 0);
  // What is not finite must reach the means, and through them the output.
  if (!(largest_of_all > limit && largest_of_all < HUGE_FLOAT)) return 0;
  u32 outliers = 0;
  UNROLL
  for (int r = 0; r < ROWS; r++)
    outliers |= (element({{largest[r]}}, 0) > limit) << r;
  return warp_reduce<1, ROW_CHUNKS>(outliers, [](u32 a, u32 b) { return a | b; });
}

// Of each channel, over the rows that have a bit in `rows`.
template <int ROWS>
DEV void find_range(Chunk& highest, Chunk& lowest, const Chunk (&v)[ROWS], u32 rows) {
  UNROLL
  for (int i = 0; i < 4; i++) {
    highest.pair[i] = INFINITIES_X2 | 0x80008000;
    lowest.pair[i] = INFINITIES_X2;
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      if (rows >> r & 1) {
        highest.pair[i] = max_x2(highest.pair[i], v[r].pair[i]);
        lowest.pair[i] = min_x2(lowest.pair[i], v[r].pair[i]);
      }
    }
  }
}

constexpr int STATS_CTAS_PER_SM = (HEAD_DIM == 64 ? 768 : HEAD_DIM == 128 ? 512 : 256) / PREPARE_THREADS;

KERNEL(PREPARE_THREADS, STATS_CTAS_PER_SM)
void kv_tile_stats(const __grid_constant__ Params params) {
  wait_for_earlier_kernels();
  constexpr int ROW_STRIDE = PREPARE_THREADS / ROW_CHUNKS;
  constexpr int THREAD_ROWS = BLOCK_N / ROW_STRIDE;
  // The statistics before VISIBLE_KEYS are those that each channel has. After them comes V's mean with its outliers.
  constexpr int V_SUMMARY = VISIBLE_KEYS;
  // [statistic][row][element][chunk], with room to spare, so that a warp's lanes write to different banks.
  __shared__ float partial[V_SUMMARY + 1][ROW_STRIDE][HEAD_DIM + ROW_CHUNKS];
  const KeyTile tile(params, blockIdx.x);
  if (tile.remaining <= 0) return;
  const int first_row = threadIdx.x / ROW_CHUNKS;
  const int chunk = threadIdx.x % ROW_CHUNKS;

  // Load one chunk of each of the thread's rows.
  Chunk k[THREAD_ROWS], v[THREAD_ROWS];
  u32 visible = 0;
  UNROLL
  for (int r = 0; r < THREAD_ROWS; r++)
    visible |= (tile.padded_bias(params.key_bias, first_row + r * ROW_STRIDE) != MINUS_INFINITY) << r;
  int tokens[THREAD_ROWS];
  UNROLL
  for (int r = 0; r < THREAD_ROWS; r++)
    tokens[r] = tile.token(first_row + r * ROW_STRIDE);
  UNROLL
  for (int r = 0; r < THREAD_ROWS; r++) {
    const int chunks = visible >> r & 1 ? params.row_chunks : 0;
    k[r] = load_chunk(params.k.row(tile.batch, tile.head, tokens[r]), chunk, chunks);
    v[r] = load_chunk(params.v.row(tile.batch, tile.head, tokens[r]), chunk, chunks);
  }

  // Count the visible keys. A summary weighs as much as they do together.
  float visible_keys = 0;
  float summary_weight = 0;
  UNROLL
  for (int key = 0; key < BLOCK_N; key += 32) {
    const float bias_log2 = tile.padded_bias(params.key_bias, key + threadIdx.x % 32);
    visible_keys += bias_log2 != MINUS_INFINITY;
    summary_weight += exp2_fast(bias_log2);
  }
  visible_keys = warp_reduce<1, 32>(visible_keys, Sum());
  summary_weight = warp_reduce<1, 32>(summary_weight, Sum());
  if (threadIdx.x == 0) {
    params.tile_stat(tile.head, VISIBLE_KEYS)[tile.slot] = visible_keys;
    if (params.summary_tiles) {
      *(float*)params.summary_bias.row(tile.batch, tile.head, tile.n_block) = log2_fast(summary_weight);
    }
  }

  // Reduce over the thread's rows.
  const u32 usual = visible & ~find_outliers(v, params.tile_stat(tile.head, V_USUAL_LARGEST)[tile.slot]);
  const float inv_count = 1.f / fmaxf(visible_keys, 1);
  const auto own_partial = [&](int which, int i) -> float& {
    return partial[which][first_row][i * ROW_CHUNKS + chunk];
  };
  const auto store_mean = [&](int which, const Chunk(&x)[THREAD_ROWS], u32 rows) {
    UNROLL
    for (int i = 0; i < 8; i++) {
      float mean = 0;
      UNROLL
      for (int r = 0; r < THREAD_ROWS; r++) {
        if (rows >> r & 1) mean = fmaf(element(x[r], i), inv_count, mean);
      }
      own_partial(which, i) = mean;
    }
  };
  store_mean(K_MEAN, k, ~0u);
  store_mean(V_MEAN, v, usual);
  if (params.summary_tiles) store_mean(V_SUMMARY, v, ~0u);
  Chunk highest, lowest;
  find_range(highest, lowest, v, usual);
  UNROLL
  for (int i = 0; i < 8; i++) {
    own_partial(V_HIGHEST, i) = element(highest, i);
    own_partial(V_NEGATED_LOWEST, i) = -element(lowest, i);
  }
  __syncthreads();

  // Reduce over the threads.
  const auto store_summary = [&](int which, int channel, float mean) {
    ((u16*)(which == K_MEAN ? params.k_summaries : params.v_summaries)
         .row(tile.batch, tile.head, tile.n_block))[channel] = pack_x2(mean, 0);
  };
  for (int i = threadIdx.x; i < (V_SUMMARY + (params.summary_tiles > 0)) * HEAD_DIM; i += PREPARE_THREADS) {
    const int which = i / HEAD_DIM;
    const int column = i % HEAD_DIM;
    const int channel = column % ROW_CHUNKS * 8 + column / ROW_CHUNKS;
    const bool is_mean = which != V_HIGHEST && which != V_NEGATED_LOWEST;
    float result = partial[which][0][column];
    UNROLL
    for (int r = 1; r < ROW_STRIDE; r++)
      result = is_mean ? result + partial[which][r][column] : fmaxf(result, partial[which][r][column]);
    if (which != V_SUMMARY) params.tile_stat(tile.head, which, channel)[tile.slot] = result;
    if ((which == K_MEAN || which == V_SUMMARY) && params.summary_tiles) store_summary(which, channel, result);
  }
}

// A warp's share of the reductions over tiles: one channel of one key head of one sequence.
struct ChannelIndex {
  int batch;
  int head;
  int channel;
  int first_slot, end_slot;
  int seqlen;

  DEV ChannelIndex(const Params& params) {
    const i64 warp = (i64)blockIdx.x * PREPARE_WARPS + threadIdx.x / 32;
    channel = warp % HEAD_DIM;
    head = warp / HEAD_DIM % params.key_heads;
    batch = warp / HEAD_DIM / params.key_heads;
    const SeqInfo seq = params.key_seq(batch);
    first_slot = seq.first_block;
    end_slot = first_slot + ceil_div(seq.length, BLOCK_N);
    seqlen = seq.length;
  }
};

KERNEL(PREPARE_THREADS)
void kv_channel_stats(const __grid_constant__ Params params) {
  wait_for_earlier_kernels();
  const ChannelIndex at(params);
  float visible_keys = 0;
  float k_mean = 0;
  float v_mean = 0;
  float highest = -HUGE_FLOAT;
  float negated_lowest = -HUGE_FLOAT;
  float min_tile_amax = HUGE_FLOAT;
  float usual_largest = HUGE_FLOAT;
  _Pragma("unroll 4")
  for (int slot = at.first_slot + threadIdx.x % 32; slot < at.end_slot; slot += 32) {
    const auto tile_stat = [&](int which) { return params.tile_stat(at.head, which, at.channel)[slot]; };
    const float keys = params.tile_stat(at.head, VISIBLE_KEYS)[slot];
    const float weight = keys * (1.f / at.seqlen);
    const float high = tile_stat(V_HIGHEST);
    const float negated_low = tile_stat(V_NEGATED_LOWEST);
    visible_keys += keys;
    k_mean = fmaf(tile_stat(K_MEAN), weight, k_mean);
    v_mean = fmaf(tile_stat(V_MEAN), weight, v_mean);
    highest = fmaxf(highest, high);
    negated_lowest = fmaxf(negated_lowest, negated_low);
    if (keys) min_tile_amax = fminf(min_tile_amax, fmaxf(high, negated_low));
    const float largest = params.tile_stat(at.head, V_USUAL_LARGEST)[slot];
    if (largest > 0) usual_largest = fminf(usual_largest, largest);
  }
  visible_keys = fmaxf(warp_reduce<1, 32>(visible_keys, Sum()), 1);
  k_mean = warp_reduce<1, 32>(k_mean, Sum()) * (at.seqlen / visible_keys);
  v_mean = warp_reduce<1, 32>(v_mean, Sum()) * (at.seqlen / visible_keys);

  // A mean far beyond some tile's values would drown them, and there may be queries that see only that tile.
  const float subtracted_mean = fabsf(v_mean) / 2 <= -warp_reduce<1, 32>(-min_tile_amax, Max()) ? v_mean : 0;
  const float amax = warp_reduce<1, 32>(fmaxf(highest - subtracted_mean, negated_lowest + subtracted_mean), Max());
  usual_largest = -warp_reduce<1, 32>(-usual_largest, Max());
  const float least = fmaxf(params.least_range * (usual_largest < HUGE_FLOAT ? usual_largest : 1), 1e-30f);
  if (threadIdx.x % 32 == 0) {
    ChannelStats& stats = params.channel_stats_of(at.batch, at.head);
    stats.k_mean[at.channel] = pack_x2(k_mean, 0);
    stats.v_mean[at.channel] = subtracted_mean;
    stats.v_scale[at.channel] = fmaf(v_mean, 0.f, fmaxf(amax, least) / V_MAX);  // NaN if V holds one
    if (at.channel == 0) stats.visible_keys = visible_keys;
  }
}
