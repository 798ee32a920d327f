"""Attention Compare's recommendation, on made-up measurements."""

import itertools
import math

import pytest
from PIL import ImageDraw

from attention_patch.nodes.comparison.chart import chart
from attention_patch.nodes.comparison.profiler import CANDIDATES, NO_PATCH, Measurements, Workload
from attention_patch.nodes.comparison.results import comparison, table
from attention_patch.runtime.settings import Settings

MEASURED = {
    NO_PATCH: (10, 0.002),
    "dense": (6, 0.002),
    "auto": (3, 0.007),
    "sage2": (3, 0.007),
    "sage2++": (2.95, 0.008),
}
MEASURED |= {"int8": (4, 0.004), "sla 0.5": (2, 0.03), "sla 0.9": (1, 0.2)}
WORKLOAD = Workload(calls=1000, other_seconds=2)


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
    facts = comparison(measurements, max_error, False, WORKLOAD)
    assert facts["recommended"]["inputs"] == inputs
    assert len(table(facts).splitlines()) == 9 and chart(facts, "a card").shape == (1, 560, 900, 3)


def measured(kernel="a kernel", **changes):
    return {name: Measurements([ms / 1000], [error], {kernel}) for name, (ms, error) in (MEASURED | changes).items()}


def test_the_recommendation_holds_all_that_a_patch_needs_to_run_as_measured():
    settings = comparison(measured(), 0.05, False, WORKLOAD)["recommended"]["settings"]
    sparse = {"sparsity": 0.5, "skipped": "auto", "regroup": True, "references": "sparse", "sparse_start": 0}
    assert settings == {"mode": "sla", "sparse_end": 1, "dense_blocks": "", "max_error": Settings.max_error} | sparse


def test_the_advice_gives_the_saving_and_places_the_default_sla():
    advice = comparison(measured(**{"sla 0.8": (1.5, 0.12)}), 0.05, False, WORKLOAD)["recommended"]
    saving = "It would save about 8.0 s of these steps: sampling would run 3.0 times as fast."
    assert advice["summary"] == f"Recommended: mode sla, sparsity 0.5. {saving}"
    assert "The default sla 0.8 is faster, at an error of 0.120, which is usual for sla" in advice["text"]


def test_a_simulation_is_given_no_speed_up():
    text = comparison(measured("sla on reference"), 0.05, False, WORKLOAD)["recommended"]["text"]
    assert "simulated" in text and "would save" not in text


@pytest.mark.parametrize("point", [(1, 0.05), (0.1, 0.9), (100, 0.0001)])
def test_no_label_of_the_chart_covers_another_even_where_the_points_coincide(point, monkeypatch):
    boxes, write = [], ImageDraw.ImageDraw.text

    def record(draw, place, text, colour, font, anchor):
        boxes.append(draw.textbbox(place, text, font, anchor))
        write(draw, place, text, colour, font, anchor)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record)
    crowded = dict.fromkeys((name for name in CANDIDATES if name.startswith("sla")), point)
    _, height, width, _ = chart(comparison(measured(**crowded), 0.05, False, WORKLOAD), "NVIDIA GeForce RTX 4090").shape
    assert all(left >= 0 and right <= width and top >= 0 and bottom <= height for left, top, right, bottom in boxes)
    for a, b in itertools.combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
