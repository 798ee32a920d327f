"""A report's first line."""

import pytest

from attention_patch.runtime.report.summary import summary

FACTS = {"not_finite": None, "kernels": [{}], "speed_up": 2.0, "measured_error": None, "sparsity_reached": None}


@pytest.mark.parametrize(
    ("facts", "kernels", "words"),
    [
        ({"measured_error": 0.034}, ["sla on mma"], "2.0 times as fast as ComfyUI's own, at a measured error of 3.4%."),
        ({"sparsity_reached": 0.9}, ["sla on mma"], "with 90% of it skipped."),
        ({"sparsity_reached": 0.0}, ["sage2 on mma"], "in 8 bits with nothing skipped."),
        ({}, ["dense on cudnn"], "and was exact."),
        ({}, ["dense on cudnn", "int8 on mma"], "in 8 bits"),
        ({"speed_up": 0.97}, ["int8 on mma"], "about as fast as"),
        ({"speed_up": 0.5}, ["int8 on mma"], "2.0 times slower than"),
        ({"speed_up": None}, ["int8 on mma"], "Its speed-up was not measured."),
        ({"speed_up": None}, ["int8 on reference"], "A simulation has no speed-up."),
        ({"speed_up": None}, [], "handed every attention call back."),
        ({"speed_up": None, "kernels": []}, [], "no attention call reached the patch."),
        ({"not_finite": {"cause": "model"}}, ["int8 on mma"], "The result is broken"),
    ],
)
def test_it_claims_only_what_was_measured(facts, kernels, words):
    assert words in summary(FACTS | facts, kernels, "ComfyUI")
