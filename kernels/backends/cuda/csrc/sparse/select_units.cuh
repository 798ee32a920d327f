// Writes each query block's unit list. Two thresholds for the whole head say how many nodes a block opens into fine
// summaries, and how many units it takes exactly; the block then takes its best. A warp takes a block.
#pragma once
#include "sparse/params.cuh"

// The merit at which a head's budget runs out, and the share of that merit's items that still fit.
struct HeadThreshold {
  int merit = 0;
  float tied_share = 0;

  DEV HeadThreshold(const u64* histogram, u64 budget) {
    constexpr int LANE_BINS = MERIT_BINS / 32;
    const int top = MERIT_BINS - 1 - threadIdx.x % 32 * LANE_BINS;
    u64 counts[LANE_BINS];
    u64 own = 0;
    UNROLL
    for (int i = 0; i < LANE_BINS; i++) {
      counts[i] = histogram[top - i];
      own += counts[i];
    }
    u64 above = warp_exclusive_sum(own);
    UNROLL
    for (int i = 0; i < LANE_BINS; i++) {
      if (top > i && above <= budget && budget < above + counts[i]) {
        merit = top - i;
        tied_share = (float)(budget - above) / counts[i];
      }
      above += counts[i];
    }
    merit = redux_max(merit);
    tied_share = warp_reduce<1, 32>(tied_share, Max());
  }

  template <typename Count>
  DEV float wanted(Count count_at_least) const {
    const int above = count_at_least(merit + 1);
    return above + tied_share * (count_at_least(merit) - above);
  }
};

// A bit for each of a node's 16 units whose merit is at least `least`, which may be up to MERIT_BINS.
DEV u32 units_at_least(const uint4& merits, int least) {
  const u32 words[4] = {merits.x, merits.y, merits.z, merits.w};
  u32 bits = 0;
  UNROLL
  for (int i = 0; i < 4; i++) {
    const u32 flags = (words[i] + (MERIT_BINS - least) * 0x01010101u) >> 7 & 0x01010101;
    bits |= flags * 0x01020408 >> 24 << 4 * i;
  }
  return bits;
}

// One query block's merits. Among nodes of equal merit the earlier rank higher.
struct BlockMerits {
  static constexpr int NODE_BITS = 15;
  const uint4* units;
  const u8* nodes;
  int num_nodes;

  DEV u32 rank(int node) const { return __ldg(nodes + node) << NODE_BITS | ((1 << NODE_BITS) - 1 - node); }

  DEV int count_nodes(u32 least_rank) const {
    int count = 0;
    _Pragma("unroll 4")
    for (int node = threadIdx.x % 32; node < num_nodes; node += 32)
      count += rank(node) >= least_rank;
    return redux_sum(count);
  }

  // The rank of the `count`-th best node: its merit by a search, and its place by counting those that tie with it.
  DEV u32 nth_best_rank(int count) const {
    const u32 merit = radix_select(count, MERIT_BINS / 2, [&](u32 least) { return count_nodes(least << NODE_BITS); });
    int ties_left = count - count_nodes((merit + 1) << NODE_BITS);
    _Pragma("unroll 1")
    for (int first = 0; ties_left > 0; first += 32) {
      const int node = first + threadIdx.x % 32;
      const bool is_tied = node < num_nodes && __ldg(nodes + node) == merit;
      const u32 tied_lanes = __ballot_sync(FULL_MASK, is_tied);
      const bool is_last = is_tied && lanes_before(tied_lanes) == ties_left - 1;
      ties_left -= __popc(tied_lanes);
      if (ties_left <= 0) return redux_max(is_last ? rank(node) : 0);
    }
    return (merit + 1) << NODE_BITS;
  }

  // Only within the nodes that reach `least_rank`.
  DEV int count_units(int least, u32 least_rank) const {
    int count = 0;
    _Pragma("unroll 4")
    for (int node = threadIdx.x % 32; node < num_nodes; node += 32) {
      if (rank(node) >= max(least_rank, (u32)least << NODE_BITS))
        count += __popc(units_at_least(__ldg(units + node), least));
    }
    return redux_sum(count);
  }
};

// A list has the exact units, the pinned units, a unit of fine summaries for each opened node, all the coarse
// summaries, and padding up to whole tiles.
struct ListWriter {
  const SparseParams& params;
  const BlockMerits& merits;
  u32* entries;
  u32 opened_rank;
  int exact_merit;
  int ties_left;  // of that merit

  DEV void write_routed(int first_fine_entry, int first_coarse_entry) {
    const int lane = threadIdx.x % 32;
    int exact_before = 0;
    int opened_before = 0;
    _Pragma("unroll 1")
    for (int node = lane; node - lane < merits.num_nodes; node += 32) {
      const bool is_opened = node < merits.num_nodes && merits.rank(node) >= opened_rank;
      const uint4 units = is_opened ? __ldg(merits.units + node) : uint4{};
      u32 exact = units_at_least(units, exact_merit + 1);
      u32 tied = units_at_least(units, exact_merit) & ~exact;
      const int ties = __popc(tied);
      for (int own_ties = min(ties_left - warp_exclusive_sum(ties), ties); own_ties > 0; own_ties--) {
        exact |= tied & -tied;
        tied &= tied - 1;
      }
      ties_left -= redux_sum(ties);

      u32* own_entries = entries + exact_before + warp_exclusive_sum(__popc(exact));
      for (u32 bits = exact; bits; bits &= bits - 1)
        *own_entries++ = node * UNIT + __ffs(bits) - 1;
      exact_before += redux_sum(__popc(exact));

      const u32 opened_lanes = __ballot_sync(FULL_MASK, is_opened);
      if (is_opened)
        entries[first_fine_entry + opened_before + lanes_before(opened_lanes)] = summary_entry(node, exact);
      opened_before += __popc(opened_lanes);

      const u32 masked_lanes = __ballot_sync(FULL_MASK, is_opened || node >= merits.num_nodes);
      if (lane % UNIT == 0 && node < merits.num_nodes) {
        entries[first_coarse_entry + node / UNIT] =
            summary_entry(params.nodes + node / UNIT, masked_lanes >> lane & 0xFFFF);
      }
    }
  }
};

KERNEL(SELECT_THREADS)
void select_units(const __grid_constant__ SparseParams params) {
  wait_for_earlier_kernels();
  const int lane = threadIdx.x % 32;
  const i64 warp = (i64)blockIdx.x * (SELECT_THREADS / 32) + threadIdx.x / 32;
  const int head_index = warp / params.routed_blocks;
  const int block = warp % params.routed_blocks;
  if (head_index >= params.num_heads() || params.states[head_index].skips_sparse) return;
  if (params.phase == TRIAL_PASS && block % params.trial_stride) return;
  const int nodes = params.routed_nodes;
  const BlockMerits merits = {(const uint4*)params.unit_merits + warp * nodes, params.node_merits + warp * nodes,
                              nodes};
  constexpr int NODE_BITS = BlockMerits::NODE_BITS;

  // Step 1: this block's part of the head's budget.
  const int visible = params.queries.num_visible(head_index / params.base.heads, head_index % params.base.heads);
  const float counted_blocks = ceil_div(visible, QUERY_BLOCK);
  const float share = params.states[head_index].share;
  const u64* histograms = params.merit_histograms + (i64)head_index * 2 * MERIT_BINS;
  const int routed_units = params.routed_units();
  const HeadThreshold of_units(histograms, counted_blocks * share * routed_units);
  const HeadThreshold of_nodes(histograms + MERIT_BINS,
                               counted_blocks * fmaxf(OPENED_FACTOR * sqrtf(share) * nodes, MIN_OPENED));
  const float budgets = params.max_error ? 1 : MAX_BLOCK_BUDGETS * share;
  const float most_units = fminf(ceilf(budgets * routed_units), params.max_block_units);
  const float wanted_units =
      fminf(of_units.wanted([&](int least) { return merits.count_units(least, 0); }), most_units);
  const float wanted_nodes = of_nodes.wanted([&](int least) { return merits.count_nodes(least << NODE_BITS); });

  // Step 2: open the best nodes. Rounding by a fraction that differs between blocks keeps the head's total.
  const float dither = sample_index(block, 1024) / 1024.f;
  const int enough_nodes = wanted_units / MAX_EXACT_PER_OPENED + 2;
  const int opened = min(max((int)(wanted_nodes + dither), enough_nodes), merits.count_nodes(1 << NODE_BITS));
  const u32 opened_rank = opened ? merits.nth_best_rank(opened) : ~0u;

  // Step 3: take the best of their units, so many that the list is whole tiles.
  const auto count_units = [&](u32 least) { return merits.count_units(least, opened_rank); };
  const int pinned_units = params.key_units() - routed_units;
  const int coarse_units = ceil_div(nodes, UNIT);
  const int others = pinned_units + opened + coarse_units;
  const int available = count_units(1);
  int exact = (int)((wanted_units + others) / TILE_UNITS + dither) * TILE_UNITS - others;
  while (exact < TILE_UNITS)
    exact += TILE_UNITS;
  if (exact > available || wanted_units >= available) exact = available;
  const int exact_merit = exact ? max(radix_select(exact, MERIT_BINS / 2, count_units), 1u) : OWN_MERIT;

  // Step 4: write the list.
  u32* list = params.list(head_index, block);
  u32* entries = list + LIST_ENTRIES;
  const int num_steps = ceil_div(exact + others, TILE_UNITS);
  ListWriter writer = {params, merits, entries, opened_rank, exact_merit, exact - count_units(exact_merit + 1)};
  writer.write_routed(exact + pinned_units, exact + pinned_units + opened);
  for (int i = lane; i < pinned_units; i += 32)
    entries[exact + i] = routed_units + i;
  if (exact + others + lane < num_steps * TILE_UNITS) entries[exact + others + lane] = PADDING_ENTRY;
  if (lane == 0) {
    list[LIST_STEPS] = num_steps;
    list[LIST_KEY_UNITS] = exact + pinned_units;
  }
}
