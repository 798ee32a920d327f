// Quantises regrouped K and V into packed units, and makes their summaries. A CTA takes a node, and a warp each unit.
//
// A summary averages its keys and values by the softmax of their mean scores against the sampled queries. Its bias
// makes its log-weight right on average over those queries: a plain mean always weighs too little, as exp is convex.
#pragma once
#include "layout/hadamard.cuh"
#include "ptx/copy.cuh"
#include "sparse/params.cuh"

constexpr int PACK_WARPS = PACK_THREADS / 32;
static_assert(UNIT % PACK_WARPS == 0 && PACK_THREADS >= HEAD_DIM,
              "PACK_THREADS must cover a node's units and channels");

// A node's fine summaries, unrounded but in the units and the order of a packed tile. The spare floats spread them
// over the banks.
struct NodeSummaries {
  float k[UNIT][HEAD_DIM + 4];
  float v[UNIT][HEAD_DIM + 4];
  float lse_log2[UNIT][PROBES];  // over the unit's keys, for each sampled query
  float mass_log2[UNIT];         // the same for their mean
  float mean_score[UNIT];        // of the summary
  float bias_log2[UNIT];
};

// A summary's weights, in lane t of every quad, for the keys quad_key(t, 0 to 3).
struct UnitFit {
  float shares[4];
  float spread;  // about the standard deviation of a query's scores within the unit

  // `scores` has those keys' scores against the sampled queries g and g + 8.
  DEV UnitFit(NodeSummaries& summaries, int unit, const float (&scores)[2][4], const float (&bias)[4]) {
    const int lane = threadIdx.x % 32;
    float mean_scores[4];
    UNROLL
    for (int i = 0; i < 4; i++)
      mean_scores[i] = warp_reduce<4, 32>(scores[0][i] + scores[1][i], Sum()) / PROBES;
    const float mass_log2 = softmax(shares, mean_scores, bias);
    float mean_score = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
      mean_score = fmaf(shares[i], mean_scores[i], mean_score);
    mean_score = warp_reduce<1, 4>(mean_score, Sum());

    float unused[4];
    const float lse_log2[2] = {softmax(unused, scores[0], bias), softmax(unused, scores[1], bias)};
    const float mean_lse_log2 = warp_reduce<4, 32>(lse_log2[0] + lse_log2[1], Sum()) / PROBES;
    // Jensen's gap is half the variance.
    spread = sqrtf(fmaxf(mean_lse_log2 - mass_log2, MIN_GAP));
    if (lane % 4 < 2) summaries.lse_log2[unit][lane / 4 + lane % 4 * 8] = lane % 4 ? lse_log2[1] : lse_log2[0];
    if (lane == 0) {
      summaries.mass_log2[unit] = mass_log2;
      summaries.mean_score[unit] = mean_score;
      summaries.bias_log2[unit] = mean_lse_log2 - mean_score;
    }
  }

  // Over a quad's 16 keys. Returns the log-sum-exp, in log2 units.
  DEV static float softmax(float (&p)[4], const float (&scores)[4], const float (&bias)[4]) {
    float top = -HUGE_FLOAT;
    UNROLL
    for (int i = 0; i < 4; i++)
      top = fmaxf(top, scores[i] + bias[i]);
    top = warp_reduce<1, 4>(top, Max());
    UNROLL
    for (int i = 0; i < 4; i++)
      p[i] = exp2_fast(scores[i] + bias[i] - top);
    const float sum = warp_reduce<1, 4>((p[0] + p[1]) + (p[2] + p[3]), Sum());
    UNROLL
    for (int i = 0; i < 4; i++)
      p[i] = sum == 0 ? 0 : __fdividef(p[i], sum);
    return top + log2_fast(sum);
  }

  DEV float share_of_key(int key) const {
    const int half = key / 8 * 2;
    const float even = __shfl_sync(FULL_MASK, shares[half], key % 8 / 2);
    const float odd = __shfl_sync(FULL_MASK, shares[half + 1], key % 8 / 2);
    return key % 2 ? odd : even;
  }
};

// What every unit needs of its head.
struct HeadConstants {
  Chunk queries[PROBES][ROW_CHUNKS + 4];  // the spare chunks spread them over the banks
  Chunk k_mean[ROW_CHUNKS];
  float2 v_scaling[HEAD_DIM];  // by channel: the mean, and the inverse of the scale
  LoudList loud;
  float inv_k_scale;
};

struct NodePacker {
  const SparseParams& params;
  NodeSummaries& summaries;
  int batch, head, node;
  PackedUnits packed;
  const ChannelStats& stats;
  const HeadConstants& constants;

  const int lane = threadIdx.x % 32;
  const int g = lane / 4;
  const int t = lane % 4;

  // Lane i holds the unit's key i % 16. Padding repeats the last key, as in prepare/kv_quantise.cuh.
  DEV int position(int unit) const { return (node * UNIT + unit) * UNIT + lane % UNIT; }

  DEV int token(int unit) const {
    return token_at(params.base.key_order, batch, head, min(position(unit), params.base.keys.tokens - 1));
  }

  // Loud tokens are packed as hidden ones. Where a tile without a bias cannot mask one, it counts as the mean key and
  // value, which most_loud_tokens keeps negligible.
  DEV float bias_of(int token) const {
    const View& key_bias = params.base.key_bias;
    float bias = key_bias.data ? __ldg((const float*)key_bias.row(batch, head, token)) : 0;
    _Pragma("unroll 1")
    for (int i = 0; i < constants.loud.count; i++) {
      if (constants.loud.tokens[i] == token) bias = MINUS_INFINITY;
    }
    return bias;
  }

  DEV void prefetch(const View& x, int token) const {
    if (lane / UNIT * 8 < params.base.row_chunks) prefetch_l2(x.row(batch, head, token) + lane / UNIT * 128);
  }

  DEV void pack_unit(int unit, int own_token, int next_token) const {
    const Params& base = params.base;
    const float token_bias = bias_of(own_token);
    const float own_bias = position(unit) < base.keys.tokens ? token_bias : MINUS_INFINITY;

    // A hidden key reads as the mean, and so becomes zeros.
    RowFragment keys[2];
    UNROLL
    for (int r = 0; r < 2; r++) {
      const int token = __shfl_sync(FULL_MASK, token_bias == MINUS_INFINITY ? -1 : own_token, g + 8 * r);
      keys[r] =
          load_row_fragment(token < 0 ? (const char*)stats.k_mean : base.k.row(batch, head, token), base.row_chunks);
    }
    prefetch(base.v, own_token);
    if (lane < UNIT) packed.bias(node * UNIT + unit)[lane] = own_bias;
    float bias[4];
    UNROLL
    for (int i = 0; i < 4; i++)
      bias[i] = __shfl_sync(FULL_MASK, own_bias, quad_key(t, i));

    const UnitFit fit = fit_summary(unit, keys, bias);
    pack_k(unit, keys, fit);
    prefetch(base.k, next_token);
    const float v_norm = pack_v(unit, own_token, bias, fit);
    const i64 first_unit = (params.key_head_index(batch, head) * params.nodes + node) * UNIT;
    if (lane == 0) params.unit_factors[first_unit + unit] = log2_fast(v_norm * fit.spread);
  }

  DEV UnitFit fit_summary(int unit, const RowFragment (&keys)[2], const float (&bias)[4]) const {
    const RowFragment queries[2] = {row_fragment(constants.queries[opaque(g)]),
                                    row_fragment(constants.queries[opaque(g) + 8])};
    float scores[2][4] = {};
    UNROLL
    for (int half = 0; half < 2; half++)
      add_dot_products(scores[0] + 2 * half, scores[1] + 2 * half, queries, keys[half]);
    UNROLL
    for (int i = 0; i < 8; i++)
      scores[i / 4][i % 4] *= params.base.scale * LOG2_E;
    return UnitFit(summaries, unit, scores, bias);
  }

  DEV void pack_k(int unit, const RowFragment (&keys)[2], const UnitFit& fit) const {
    const RowFragment mean = row_fragment(constants.k_mean + opaque(0));
    const float inv_scale = constants.inv_k_scale;
    const float shares[2] = {fit.share_of_key(g), fit.share_of_key(g + 8)};
    float x[2][LANE_CHANNELS];
    float summary[LANE_CHANNELS];
    hadamard_rotate(x, keys, &mean);
    UNROLL
    for (int i = 0; i < LANE_CHANNELS; i++) {
      UNROLL
      for (int r = 0; r < 2; r++)
        x[r][i] *= inv_scale;
      summary[i] = fmaf(shares[0], x[0][i], shares[1] * x[1][i]);
    }
    UNROLL
    for (int core = 0; core < HEAD_DIM / 16; core++) {
      UNROLL
      for (int r = 0; r < 2; r++)
        ((u32*)packed.k_row(node * UNIT + unit, g + 8 * r, core))[t] = pack_int8x4(x[r] + 4 * core);
    }
    warp_reduce_scatter<4, 32>(summary);
    UNROLL
    for (int i = 0; i < LANE_CHANNELS / 8; i++) {
      const int index = LANE_CHANNELS / 8 * g + i;
      summaries.k[unit][index / 4 * 16 + 4 * t + index % 4] = summary[i];
    }
  }

  // Returns the values' root mean square, as a share of their range.
  DEV float pack_v(int unit, int own_token, const float (&bias)[4], const UnitFit& fit) const {
    Chunk values[HEAD_DIM / 64][4];
    float visible[4];
    UNROLL
    for (int i = 0; i < 4; i++) {
      const char* row = params.base.v.row(batch, head, __shfl_sync(FULL_MASK, own_token, quad_key(t, i)));
      visible[i] = bias[i] != MINUS_INFINITY;
      UNROLL
      for (int part = 0; part < HEAD_DIM / 64; part++)
        values[part][i] = load_chunk(row, v_channel(8 * part, g) / 8, visible[i] ? params.base.row_chunks : 0);
    }
    char* unit_v = packed.v(node * UNIT + unit);
    if (ONES_IN_TILE) store_values(unit_v, HEAD_DIM / 8, visible);

    float summary[HEAD_DIM / 8] = {};
    float squares[4] = {};
    UNROLL
    for (int n = 0; n < HEAD_DIM / 8; n++) {
      const float2 scaling = constants.v_scaling[8 * n + opaque(g)];
      float x[4];
      UNROLL
      for (int i = 0; i < 4; i++) {
        x[i] = visible[i] ? (element(values[n / 8][i], n % 8) - scaling.x) * scaling.y : 0;
        summary[n] = fmaf(fit.shares[i], x[i], summary[n]);
        squares[i] = fmaf(x[i], x[i], squares[i]);
      }
      store_values(unit_v, n, x);
    }
    warp_reduce_scatter<1, 4>(summary);
    UNROLL
    for (int i = 0; i < HEAD_DIM / 32; i++)
      summaries.v[unit][8 * (HEAD_DIM / 32 * t + i) + g] = summary[i];
    float mean_square = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
      mean_square = fmaf(fit.shares[i], squares[i], mean_square);
    return sqrtf(warp_reduce<1, 32>(mean_square, Sum()) / HEAD_DIM) / V_MAX;
  }

  DEV static void store_values(char* unit_v, int n, const float (&four)[4]) {
    u32 words[V_BYTES];
    pack_pv_operand(words, four);
    store_v_operand(unit_v, n, words);
  }

  DEV void pack_fine_summaries() const {
    const int unit = params.first_fine_unit() + node;
    const int warp = threadIdx.x / 32;
    for (int i = warp; i < HEAD_DIM / 8; i += PACK_WARPS) {
      const int key = g + i % 2 * 8;
      ((u32*)packed.k_row(unit, key, i / 2))[t] = pack_int8x4(summaries.k[key] + i / 2 * 16 + 4 * t);
    }
    for (int n = warp; n < HEAD_DIM / 8 + ONES_IN_TILE; n += PACK_WARPS) {
      float four[4];
      UNROLL
      for (int i = 0; i < 4; i++) {
        const int key = quad_key(t, i);
        four[i] = n < HEAD_DIM / 8 ? summaries.v[key][8 * n + g] : summaries.bias_log2[key] != MINUS_INFINITY;
      }
      store_values(packed.v(unit), n, four);
    }
    if (threadIdx.x < UNIT) packed.bias(unit)[threadIdx.x] = summaries.bias_log2[threadIdx.x];
  }

  // The same formula over the node's 256 keys follows from its units'. Lane i takes unit i % 16, and query i % 16.
  DEV void pack_coarse_summary() const {
    const float own_mass_log2 = summaries.mass_log2[lane % UNIT];
    const float mass = exp2_fast(own_mass_log2 - warp_reduce<1, UNIT>(fmaxf(own_mass_log2, -HUGE_FLOAT), Max()));
    const float total = warp_reduce<1, UNIT>(mass, Sum());
    const float share = total == 0 ? 0 : mass / total;
    const float mean_score = warp_reduce<1, UNIT>(share * summaries.mean_score[lane % UNIT], Sum());

    const int channel = threadIdx.x % HEAD_DIM;
    float top = -HUGE_FLOAT;
    float sum = 0;
    float k = 0;
    float v = 0;
    UNROLL
    for (int unit = 0; unit < UNIT; unit++)
      top = fmaxf(top, summaries.lse_log2[unit][lane % PROBES]);
    UNROLL
    for (int unit = 0; unit < UNIT; unit++) {
      const float unit_share = __shfl_sync(FULL_MASK, share, unit);
      sum += exp2_fast(summaries.lse_log2[unit][lane % PROBES] - top);
      k = fmaf(unit_share, summaries.k[unit][channel], k);
      v = fmaf(unit_share, summaries.v[unit][channel], v);
    }
    const float bias_log2 = warp_reduce<1, PROBES>(top + log2_fast(sum), Sum()) / PROBES - mean_score;
    if (threadIdx.x >= HEAD_DIM) return;
    store_coarse_summary(node % UNIT, k, v, bias_log2);
    for (int key = node % UNIT + 1; key < UNIT && node == params.nodes - 1; key++)
      store_coarse_summary(key, 0, 0, MINUS_INFINITY);
  }

  // A thread stores one channel.
  DEV void store_coarse_summary(int key, float k, float v, float bias_log2) const {
    const int unit = params.first_coarse_unit() + node / UNIT;
    const auto store_value = [&](int row, float value) {
      const float four[4] = {value};
      u32 words[V_BYTES];
      pack_pv_operand(words, four);
      char* bytes = packed.v(unit) + 16 * row;
      if (V_BYTES == 2) {
        ((u16*)(bytes + key / 8 * V_COLUMN_BYTES))[key % 8] = words[0];
      } else {
        bytes[key % 8 / 2 * 4 + key / 8 * 2 + key % 2] = words[0];
      }
    };
    packed.k_row(unit, key, threadIdx.x / 16)[threadIdx.x % 16] = __float_as_uint(k + MAGIC);
    store_value(threadIdx.x, v);
    if (ONES_IN_TILE && threadIdx.x < 8) store_value(HEAD_DIM + threadIdx.x, bias_log2 != MINUS_INFINITY);
    if (threadIdx.x == 0) packed.bias(unit)[key] = bias_log2;
  }

  // Only the dense kernel reads these.
  DEV void store_headers() const {
    if (threadIdx.x >= NODE / BLOCK_N) return;
    const int first_key = node * NODE + threadIdx.x * BLOCK_N;
    const bool is_padded = !ONES_IN_TILE && first_key + BLOCK_N > params.base.keys.tokens;
    const bool has_bias = params.base.key_bias.data || is_padded;
    *(TileHeader*)(packed.tile(first_key / UNIT) + TILE_HEADER_OFFSET) = {stats.k_scale, 0, 1, (float)has_bias};
  }
};

KERNEL(PACK_THREADS, 512 / PACK_THREADS)
void pack_nodes(const __grid_constant__ SparseParams params) {
  wait_for_earlier_kernels();
  __shared__ __align__(16) NodeSummaries summaries;
  __shared__ HeadConstants constants;
  const int key_heads = params.base.queries.count * params.base.key_heads;
  const int head_index = blockIdx.x % key_heads;
  const int batch = head_index / params.base.key_heads;
  const int head = head_index % params.base.key_heads;
  const int node = blockIdx.x / key_heads;
  const ChannelStats& stats = params.base.channel_stats[head_index];
  const PackedUnits packed(params, batch, head);
  const NodePacker packer = {params, summaries, batch, head, node, packed, stats, constants};

  int token = packer.token(threadIdx.x / 32);
  packer.prefetch(params.base.k, token);
  if (threadIdx.x < HEAD_DIM) {
    const int channel = v_channel(threadIdx.x / 8, threadIdx.x % 8);
    constants.v_scaling[threadIdx.x] = {stats.v_mean[channel], 1.f / stats.v_scale[channel]};
  }
  UNROLL
  for (int i = threadIdx.x; i < PROBES * ROW_CHUNKS; i += PACK_THREADS)
    constants.queries[i / ROW_CHUNKS][i % ROW_CHUNKS] =
        params.samples[head_index].queries[i / ROW_CHUNKS][i % ROW_CHUNKS];
  copy_to_smem<PACK_THREADS>(constants.k_mean, (const Chunk(&)[ROW_CHUNKS])stats.k_mean);
  constants.inv_k_scale = __fdividef(1.f, stats.k_scale);
  static_assert(PACK_THREADS > LOUD_CAPACITY, "PACK_THREADS must cover a LoudList");
  if (threadIdx.x <= LOUD_CAPACITY)
    ((int*)&constants.loud)[threadIdx.x] = ((const int*)&params.loud_tokens[head_index].list)[threadIdx.x];
  __syncthreads();

  _Pragma("unroll 1")
  for (int unit = threadIdx.x / 32; unit < UNIT; unit += PACK_WARPS) {
    const int next_token = unit + PACK_WARPS < UNIT ? packer.token(unit + PACK_WARPS) : token;
    packer.pack_unit(unit, token, next_token);
    token = next_token;
  }
  __syncthreads();
  packer.pack_fine_summaries();
  packer.pack_coarse_summary();
  packer.store_headers();
}
