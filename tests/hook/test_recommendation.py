"""Attention Compare's recommendation, on made-up measurements."""

import math

import pytest

from attention_patch.nodes.comparison.chart import chart
from attention_patch.nodes.comparison.profiler import NO_PATCH, Measurements
from attention_patch.nodes.comparison.results import comparison, table

MEASURED = {
    NO_PATCH: (10, 0.002),
    "dense": (6, 0.002),
    "auto": (3, 0.007),
    "sage2": (3, 0.007),
    "sage2++": (2.95, 0.008),
}
MEASURED |= {"int8": (4, 0.004), "sla 0.5": (2, 0.03), "sla 0.9": (1, 0.2)}


@pytest.mark.parametrize(
    ("max_error", "changes", "inputs"),
    [
        (0.05, {}, {"mode": "sla", "sparsity": 0.5}),
        (0.01, {}, {"mode": "auto"}),
        (0.005, {}, {"mode": "int8"}),
        (0.001, {"dense": (6, 0.0015)}, {"mode": "dense"}),
        (0.05, {"sla 0.5": (2, math.nan)}, {"mode": "auto"}),
        (0.05, {NO_PATCH: (1, 0.002)}, None),
        (0.05, dict.fromkeys(MEASURED, (1, math.nan)), None),
    ],
)
def test_the_fastest_setting_within_the_error_is_recommended(max_error, changes, inputs):
    measurements = {
        name: Measurements([ms / 1000], [error], {"a kernel"}) for name, (ms, error) in (MEASURED | changes).items()
    }
    facts = comparison(measurements, max_error, is_trained=False)
    assert facts["recommended"]["inputs"] == inputs
    assert len(table(facts).splitlines()) == 9 and chart(facts, "a card").shape == (1, 560, 900, 3)
