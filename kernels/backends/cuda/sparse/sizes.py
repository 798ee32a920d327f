"""How a call's work is cut up, and the scratch space that each step needs. All of it follows from the spec."""

from __future__ import annotations

from ....call.blocks import TILE, BlockLayout
from ....call.spec import CallSpec
from ....call.tokens import ceil_div
from ....call.units import EXACT_ROWS, ODD_ROWS, QUERY_BLOCK, ROUNDS, TRIAL_BLOCKS, UNIT, UnitLayout
from ....cards import card_of
from ..config import SKETCH_BYTES, PrepareConfig
from ..params import (
    Params,
    SparseParams,
    attention_row_bytes,
    channel_stats_bytes,
    loud_tokens_bytes,
    value_range_bytes,
)
from ..scratch import Scratch
from .config import EXACT_CTAS_PER_SM, EXACT_STEP_KEYS, MERIT_BINS

TILE_UNITS = TILE // UNIT
LIST_HEADER_WORDS = 2
MIN_EXACT_SPLIT_KEYS = 512
MAX_SAMPLE_SPLITS = 16
MIN_SAMPLE_SPLIT_TILES = 16
SAMPLE_SPLIT_OVERHEAD = 4
"""In tiles: loading the rows, storing them and merging them."""


def params_without_tensors(spec: CallSpec, layout: BlockLayout, tiles: PrepareConfig, exact_rows: int) -> SparseParams:
    units = layout.units
    assert units
    packed_units = units.nodes * (UNIT + 1) + ceil_div(units.nodes, UNIT)
    tile_bytes = tiles.tile_bytes(has_mask=True)
    # A crowded head's rows and their log-sum-exps wait where its units were.
    waiting_bytes = spec.q.shape[1] // spec.k.shape[1] * units.queries * (2 * tiles.head_dim + 4)
    spare_tiles = max(ceil_div(packed_units, TILE_UNITS), ceil_div(waiting_bytes, tile_bytes)) - layout.key_tiles
    split_keys = _exact_split_keys(spec, exact_rows)
    split_tiles = _sample_split_tiles(spec, layout.key_tiles, ceil_div(units.sample_rows, QUERY_BLOCK))
    block_units = units.most_block_units(units.share, spec.max_error)
    # Rounding to whole tiles may add a tile of keys, and a tile of padding.
    longest_list = block_units + 3 * TILE_UNITS + units.key_units - units.routed_units
    longest_list += units.routed_nodes + ceil_div(units.routed_nodes, UNIT)
    return SparseParams(
        base=Params.of(spec, TILE, tile_bytes, spare_tiles),
        nodes=units.nodes,
        routed_nodes=units.routed_nodes,
        routed_blocks=units.routed_blocks,
        sampled_groups=units.sampled_groups,
        num_exact_rows=exact_rows,
        exact_splits=ceil_div(units.keys, split_keys),
        exact_split_keys=split_keys,
        sample_splits=ceil_div(layout.key_tiles, split_tiles),
        sample_split_tiles=split_tiles,
        max_block_units=block_units,
        most_loud_tokens=units.most_loud_tokens,
        list_words=LIST_HEADER_WORDS + longest_list,
        trial_stride=max(1, units.routed_blocks // TRIAL_BLOCKS),
        shared_order=layout.shares_order,
        returns_lse=spec.return_lse,
        share=units.share,
        max_error=spec.max_error or 0,
    )


def _exact_split_keys(spec: CallSpec, exact_rows: int) -> int:
    """So many that the exact rows' CTAs fill the card once."""
    row_blocks = spec.q.shape[0] * spec.q.shape[1] * exact_rows // EXACT_ROWS
    splits = max(1, EXACT_CTAS_PER_SM * card_of(spec.device).multiprocessors // row_blocks)
    return ceil_div(max(MIN_EXACT_SPLIT_KEYS, ceil_div(spec.k.shape[2], splits)), EXACT_STEP_KEYS) * EXACT_STEP_KEYS


def _sample_split_tiles(spec: CallSpec, key_tiles: int, blocks_per_head: int) -> int:
    """The sample rows are few, so their keys are cut into ranges: those that leave the last wave of CTAs fullest."""
    blocks = spec.q.shape[0] * spec.q.shape[1] * blocks_per_head

    def duration(tiles: int) -> int:
        waves = ceil_div(blocks * ceil_div(key_tiles, tiles), card_of(spec.device).multiprocessors)
        return waves * (tiles + SAMPLE_SPLIT_OVERHEAD)

    choices = (max(MIN_SAMPLE_SPLIT_TILES, ceil_div(key_tiles, splits + 1)) for splits in range(MAX_SAMPLE_SPLITS))
    return min(choices, key=duration)


class SparseScratch:
    """In order of allocation. Partial rows are freed as soon as they are merged, and later arrays take their place."""

    def __init__(self, params: SparseParams, units: UnitLayout, head_dim: int) -> None:
        base = params.base
        heads = base.queries.count * base.heads
        key_heads = base.keys.count * base.key_heads
        row_bytes = attention_row_bytes(head_dim)
        blocks = heads * units.routed_blocks

        self.statistics = Scratch()
        self.statistics.reserve(heads * params.num_exact_rows * row_bytes, "exact_rows")
        self.statistics.reserve(heads * units.sample_rows * row_bytes, "sample_rows")
        self.statistics.reserve(heads * ODD_ROWS * 8, "odd_rows")
        self.statistics.reserve(heads * units.groups * 8, "sample_errors")
        self.statistics.reserve(key_heads * params.exact_splits * value_range_bytes(head_dim), "ranges")
        self.statistics.reserve(key_heads * units.nodes * UNIT * 4, "unit_factors")
        self.statistics.reserve(heads * 2 * MERIT_BINS * 8, "merit_histograms")
        self.statistics.reserve((ROUNDS + 2) * 4, "work_counters")
        self.loud_tokens = Scratch()
        self.loud_tokens.reserve(key_heads * loud_tokens_bytes(head_dim), "loud_tokens")
        self.channel_stats = Scratch()
        self.channel_stats.reserve(key_heads * channel_stats_bytes(head_dim), "channel_stats")
        self.exact_parts = Scratch()
        self.exact_parts.reserve(heads * params.num_exact_rows * params.exact_splits * row_bytes, "partial_rows")
        self.exact_parts.reserve(key_heads * units.keys * 4, "loudness")
        self.sketches = Scratch()
        self.sketches.reserve(key_heads * units.keys * SKETCH_BYTES, "sketches")
        self.tiles = Scratch()
        self.tiles.reserve(base.key_heads * base.tile_slots * base.tile_bytes, "tiles")
        self.routes = Scratch()
        self.routes.reserve(blocks * params.list_words * 4, "lists")
        self.routes.reserve(blocks * units.routed_nodes * UNIT, "unit_merits")
        self.routes.reserve(blocks * units.routed_nodes, "node_merits")
        self.sample_parts = Scratch()
        self.sample_parts.reserve(heads * units.sample_rows * params.sample_splits * row_bytes, "partial_rows")
        self._lse_bytes = heads * units.queries * 4

    @property
    def peak_bytes(self) -> int:
        held = self.statistics.size + self.loud_tokens.size + self.tiles.size + self.routes.size
        return held + max(self.sample_parts.size, self._lse_bytes)
