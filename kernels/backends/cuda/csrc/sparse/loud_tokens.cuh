// Finds a head's loud tokens: the few whose key or value is so large that the scales, which all units share, would
// leave the others no precision. They are packed as hidden keys, and add_loud_tokens attends to them in 16 bits.
#pragma once
#include "sparse/params.cuh"

constexpr int SCALE_WARPS = SCALE_THREADS / 32;

// The INT8 scale that a token's key needs, and how far its value lies from the mean. Each is cut to bf16.
struct Loudness {
  u32 bits;

  DEV static Loudness of(float key, float value) {
    return {__byte_perm(__float_as_uint(key), __float_as_uint(value), 0x7632)};
  }
  DEV float key() const { return __uint_as_float(bits << 16); }
  DEV float value() const { return __uint_as_float(bits & 0xFFFF0000); }
  // Enough for the key before it was cut.
  DEV float k_scale() const { return key() * (1 + 0x1p-7f); }
};

struct Louder {
  DEV u32 operator()(u32 a, u32 b) const { return max_bf16x2(a, b); }
};

DEV Loudness block_loudest(Loudness own) {
  __shared__ u32 of_warps[SCALE_WARPS];
  const u32 of_warp = warp_reduce<1, 32>(own.bits, Louder());
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return {warp_reduce<1, SCALE_WARPS>(of_warps[threadIdx.x % SCALE_WARPS], Louder())};
}

// Halves the level until more than `most` threads have a token within `ratio` of it.
DEV float loud_level(float own_loudest, float loudest, float ratio, int most) {
  float level = loudest;
  // What is not finite must reach the scales, and through them the output.
  while (level < HUGE_FLOAT && __syncthreads_count(own_loudest * ratio >= level) <= most)
    level /= 2;
  return level;
}

// Every thread of a CTA of choose_scales makes one, for the same key head.
struct LoudSearch {
  const u32* loudness;
  int tokens;
  float key_level, value_level;  // a token that passes either is loud
  Loudness loudest_left;         // over the other tokens
  bool has_loud_values = false;

  DEV LoudSearch(const SparseParams& params, LoudTokens& found)
      : loudness(params.loudness + (i64)blockIdx.x * params.base.keys.tokens), tokens(params.base.keys.tokens) {
    Loudness own = {0};
    _Pragma("unroll 16")
    for (int token = threadIdx.x; token < tokens; token += SCALE_THREADS)
      own.bits = Louder()(own.bits, __ldg(loudness + token));
    loudest_left = block_loudest(own);
    key_level = loud_level(own.key(), loudest_left.key(), LOUD_KEY_RATIO, params.most_loud_tokens);
    value_level = loud_level(own.value(), loudest_left.value(), LOUD_VALUE_RATIO, params.most_loud_tokens);
    if (threadIdx.x == 0) found.list.count = 0;
    if (is_loud(loudest_left)) list(params.base, found);
  }

  DEV bool is_loud(Loudness x) const { return x.key() > key_level || x.value() > value_level; }

  // Whether the loudest unlisted token would leave most others no precision. Each thread checks one sampled token.
  DEV bool is_crowded(float query_norm) const {
    const Loudness own = {__ldg(loudness + sample_index(threadIdx.x, tokens))};
    // A hidden token reads as the means.
    const bool is_visible = own.key() > 1e-31f || own.value() > 0;
    const int visible = __syncthreads_count(is_visible);
    const auto are_most = [&](bool is_quiet) { return 2 * __syncthreads_count(is_visible && is_quiet) > visible; };
    const float score_noise = query_norm * loudest_left.key() * rsqrtf(12.f * HEAD_DIM);
    const bool by_keys = are_most(own.key() * CROWDED_KEY_RATIO < loudest_left.key()) && score_noise > MAX_SCORE_NOISE;
    const bool by_values = are_most(own.value() * CROWDED_VALUE_RATIO < loudest_left.value());
    return (by_keys || by_values) && loudest_left.key() + loudest_left.value() < HUGE_FLOAT;
  }

  DEV void list(const Params& base, LoudTokens& found) {
    __shared__ int unsorted[LOUD_CAPACITY];
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    Loudness own = {0};
    _Pragma("unroll 8")
    for (int token = threadIdx.x; token < tokens; token += SCALE_THREADS) {
      const Loudness x = {__ldg(loudness + token)};
      if (is_loud(x)) {
        const int slot = atomicAdd(&count, 1);
        if (slot < LOUD_CAPACITY) unsorted[slot] = token;
      } else {
        own.bits = Louder()(own.bits, x.bits);
      }
    }
    const Loudness left = block_loudest(own);
    // The levels counted threads, which may have many loud tokens each.
    if (count > LOUD_CAPACITY) return;
    has_loud_values = loudest_left.value() > value_level;
    loudest_left = left;

    if (threadIdx.x == 0) found.list.count = count;
    // In ascending order, so that results repeat bit for bit.
    for (int n = threadIdx.x / ROW_CHUNKS; n < count; n += SCALE_THREADS / ROW_CHUNKS) {
      int rank = 0;
      for (int i = 0; i < count; i++)
        rank += unsorted[i] < unsorted[n];
      copy_token(base, unsorted[n], found, rank);
    }
  }

  // A thread copies one chunk of the key and of the value.
  DEV static void copy_token(const Params& base, int token, LoudTokens& found, int slot) {
    const int batch = blockIdx.x / base.key_heads;
    const int head = blockIdx.x % base.key_heads;
    const int chunk = threadIdx.x % ROW_CHUNKS;
    found.k[slot][chunk] = load_chunk(base.k.row(batch, head, token), chunk, base.row_chunks);
    found.v[slot][chunk] = load_chunk(base.v.row(batch, head, token), chunk, base.row_chunks);
    if (chunk) return;
    found.list.tokens[slot] = token;
    found.bias[slot] = base.key_bias.data ? __ldg((const float*)base.key_bias.row(batch, head, token)) : 0;
  }
};
