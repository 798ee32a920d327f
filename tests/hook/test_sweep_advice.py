"""Which of a sweep's rows is recommended, and how its settings are read."""

import itertools
import re

import pytest

from attention_patch.nodes.sweep import advice, candidates


def row(line, seconds, psnr=None, audio_snr=None, error=None):
    (settings,) = candidates.parse(line) or [None]
    figures = {"seconds": seconds, "speed_up": 100 / seconds, "psnr": psnr, "audio_snr": audio_snr}
    ran = {"kernels": ["sage2 on wgmma"], "forecast_steps": 5 * ("forecast" in line), "error": error}
    return {"settings": settings, "label": candidates.label(settings)} | figures | ran


@pytest.mark.parametrize(
    ("rows", "best", "words"),
    [
        (
            [("auto", 50, 46), ("auto forecast=0.5", 25, 35), ("sla", 20, 34.9)],
            2,
            "saves 75.0 s of 100.0, .* 4.0 times",
        ),
        (
            [("auto", 50, 25), ("auto forecast=0.5", 25, 23.5), ("sla", 20, 22)],
            2,
            "23.0 dB.* rounding, in mode=auto, .* 25",
        ),
        ([("auto forecast=0.5", 25, 23.5), ("sla", 20, 22)], 0, "No candidate reaches 35.0 dB. Add the line mode=auto"),
        ([("auto", 50, 46, 30), ("auto forecast=0.5", 25, 40, 12)], 1, "35.0 dB and 20.0 dB in the sound"),
        ([("auto", 120, 46)], 0, "slower than no patch"),
        ([("auto", 99, 100)], 1, "saves any time"),
        ([("sla", 1, None, None, {"kind": "KernelError"}), ("auto", 50, 46)], 2, "saves 50.0 s"),
        ([("sla", 1, None, None, {"kind": "KernelError"})], 0, "No candidate has a result"),
    ],
)
def test_the_recommendation(rows, best, words):
    rows = [row("", 100), *(row(*each) for each in rows)]
    recommended = advice.recommend(rows)
    assert (recommended["row"], recommended["settings"]) == (best, rows[best]["settings"])
    assert re.search(words, recommended["text"])


@pytest.mark.parametrize(
    "line",
    [
        "\ufeffmode=sla sparsity=0.6 regroup=false dense_blocks=0-2,39",
        "SLA;\tSparsity : 0,60; regroup=Off; dense_blocks='0-2,39' # the fast one",
        '{"mode": "sla", "sparsity": 0.6, "regroup": false, "dense_blocks": "0-2,39"},',
        "mode\uff1d\u201csla\u201d\u00a0sparsity=.6 regroup=0 dense_blocks=0-2,39\r\n\r\n",
    ],
)
def test_a_line_as_people_type_it(line):
    assert candidates.parse(line) == [{"mode": "sla", "sparsity": 0.6, "regroup": False, "dense_blocks": "0-2,39"}]


@pytest.mark.parametrize("abilities", [*itertools.product((False, True), repeat=3)])
def test_a_chosen_candidates_label_can_be_typed(abilities):
    chosen = candidates.choose(*abilities)
    assert candidates.parse("\n".join(map(candidates.label, chosen))) == chosen and len(chosen) <= 6
