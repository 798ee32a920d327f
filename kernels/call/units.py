"""The sizes of sparse attention on gathered units, which backends/eager/units.py explains."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .tokens import ceil_div

UNIT = 16
"""The keys that are taken or summarised together."""
NODE = UNIT * UNIT
"""The keys of one coarse summary."""
QUERY_BLOCK = 128
"""The queries that share one choice of units."""
CENTROIDS = 4
"""The mean queries by which a block ranks the units."""
OPENED_FACTOR = 1.4
"""For a given time, the error is least with this times the root of the exact share in opened nodes."""
MIN_OPENED = 16
"""The nodes that a block opens on average, however short the sequence: two tiles of fine summaries."""
MAX_EXACT_PER_OPENED = 12.0
MAX_BLOCK_BUDGETS = 4
"""Without `max_error`, no block takes more than this many times the head's mean."""
MIN_GAP = 1e-4
"""Under this, a unit's spread of scores is lost in rounding."""

GROUP_ROWS = 64
SAMPLE_ROW = 48
"""Of each group of queries, this one also attends to every key. It is the median of a sorted half."""
CORRECTION_SHARE = 1 / 3
"""How much of that row's error is taken off its group. The rest is mostly the row's own."""
ODD_ROWS = 32
"""Odd rows are outliers: queries far from their centroid. They may be wrong where no other row is, so this many
also attend to every key."""
MIN_QUERIES_FOR_ODD_ROWS = 8 * ODD_ROWS

MAX_LOUD_TOKENS = 32
KEYS_PER_LOUD_TOKEN = 128
"""A head may have so many loud keys, and as many loud values."""
LOUD_KEY_RATIO = 2.0
"""A key is loud if it needs this many times the scale that would do without the loudest few."""

# A head is crowded, and runs in 16 bits, if large tokens remain once the loud ones are set apart.
CROWDED_KEY_RATIO = 4.0
"""The largest key that remains, over the median key. Past this, `MAX_SCORE_NOISE` decides."""
MAX_SCORE_NOISE = 0.05
"""The standard deviation that rounding the keys may add to a score."""
CROWDED_VALUE_FACTOR = 16.0
"""The largest value that remains, over the median value, as a multiple of `LOUD_VALUE_RATIO`."""

EXACT_ROWS = 64
"""The error is measured on a multiple of this many rows of each head."""
MAX_EXACT_ROWS = 4 * EXACT_ROWS
EXACT_ROWS_PER_CALL = 12 * EXACT_ROWS
HIGH_SHARE = 0.5
"""From here on a few rows hold most of the error, and the call is long enough to afford twice the sample."""
WORST_ROW_LIMIT = 2.0
"""The worst sampled row counts as at most this many times the next worst. A rare row would otherwise stand for many."""

ROUNDS = 3
"""With `max_error`: how often a head may run sparse before it runs dense."""
TRIAL_BLOCKS = 16
"""These run first, to find the heads that need more."""
LOOSE_BOUND = 0.2
"""So few heads exceed a `max_error` of this or more that the trial and the last round are not worth launching."""
ACCEPTED_ERROR = 0.9
TRIAL_ACCEPTED_ERROR = 1.3
AIMED_ERROR = 0.75
"""As shares of `max_error`. They leave room for the rows that were not sampled."""
ERROR_EXPONENT = 0.7
"""The error falls about as this power of the exact share."""
MAX_SPARSE_SHARE = 0.65
"""Past this, the dense kernel is as fast."""
DENSE_DECAY = 0.9
"""A head that starts on the dense kernel shows nothing of what it needs, so it is taken to need this much of the share
that it was given. It is then tried sparse again after a few passes."""


@dataclass(frozen=True)
class UnitLayout:
    queries: int
    keys: int
    routed_queries: int
    routed_keys: int
    """The tokens that are regrouped. Those after them are pinned: always exact."""
    share: float
    """Of the routed units, those that a routed block takes exactly, on average over a head. A call may ask for less."""

    @property
    def nodes(self) -> int:
        return ceil_div(self.keys, NODE)

    @property
    def routed_nodes(self) -> int:
        return ceil_div(self.routed_keys, NODE)

    @property
    def key_units(self) -> int:
        return ceil_div(self.keys, UNIT)

    @property
    def routed_units(self) -> int:
        return ceil_div(self.routed_keys, UNIT)

    @property
    def routed_blocks(self) -> int:
        return ceil_div(self.routed_queries, QUERY_BLOCK)

    @property
    def groups(self) -> int:
        return self.routed_blocks * (QUERY_BLOCK // GROUP_ROWS)

    @property
    def sampled_groups(self) -> int:
        """The last few go without a sample row where that saves the odd rows a block of their own."""
        blocks = ceil_div(self.groups - self.groups // 10 + ODD_ROWS, QUERY_BLOCK)
        return min(self.groups, blocks * QUERY_BLOCK - ODD_ROWS)

    @property
    def sample_rows(self) -> int:
        return self.sampled_groups + ODD_ROWS

    @property
    def most_loud_tokens(self) -> int:
        return min(self.keys // KEYS_PER_LOUD_TOKEN, MAX_LOUD_TOKENS)

    @property
    def summary_units(self) -> float:
        """What a routed block meets on average."""
        return self.opened_nodes(self.share) + ceil_div(self.routed_nodes, UNIT)

    def share_for(self, asked: float | None) -> float:
        """Of a call with this `Inputs.share`."""
        return self.share if asked is None else min(self.share, max(asked, least_share(self.routed_keys)))

    def most_block_units(self, share: float, max_error: float | None) -> int:
        return math.ceil((1 if max_error else min(1, MAX_BLOCK_BUDGETS * share)) * self.routed_units)

    def opened_nodes(self, share: float) -> float:
        return min(self.routed_nodes, max(OPENED_FACTOR * share**0.5 * self.routed_nodes, MIN_OPENED))

    def exact_share(self, share: float) -> float:
        """Of all pairs of a query and a key, when the routed ones have this share."""
        routed_pairs = self.routed_queries * self.routed_keys / (self.queries * self.keys)
        return 1 - routed_pairs * (1 - share)


def least_share(routed_keys: int) -> float:
    """A block takes at least as many keys as it has queries."""
    return QUERY_BLOCK // UNIT / max(ceil_div(routed_keys, UNIT), 1)


def rounds(max_error: float | None) -> int:
    if not max_error:
        return 1
    return ROUNDS - 1 if max_error >= LOOSE_BOUND else ROUNDS


def exact_rows(heads: int, share: float) -> int:
    """The call's error is a mean over its heads, so fewer heads need more rows each."""
    rows_per_call = EXACT_ROWS_PER_CALL * (2 if share >= HIGH_SHARE else 1)
    return min(ceil_div(rows_per_call, heads * EXACT_ROWS) * EXACT_ROWS, MAX_EXACT_ROWS)
