"""A report's first line."""

import pytest

from attention_patch.runtime.report.summary import summary

FACTS = {"kernels": [{}], "warnings": [], "forecast": None, "measured_error": 0.12, "setup_seconds": 0.3}
FACTS |= {"seconds_saved": 9.5, "sampling_speed_up": 2.83, "settings": {"mode": "sla", "strict": False}}
FACTS |= {"sparsity_planned": 0.8, "sparsity_reached": 0.79, "heads_in_16_bits": 0}
ADDED = "Some heads needed more exact work, so max_error lowered the sparsity from 0.80 to 0.55."
SAVED, DONE = "Saved about 9.5 s: sampling ran 2.8 times as fast.", "Nothing needs doing."
LOST = "Lost about 2.0 s: sampling took 1.25 times as long."
SLOWER = {"seconds_saved": -2, "sampling_speed_up": 0.8}
UNKNOWN = {"seconds_saved": None, "sampling_speed_up": None}
FORECAST = {"forecast": {"reason": None, "seconds_saved": 4}}
OURS, SIMULATED = ["sla on mma"], ["sla on reference"]


@pytest.mark.parametrize(
    ("facts", "kernels", "line"),
    [
        ({}, OURS, f"{SAVED} {DONE}"),
        (FORECAST, [], f"{SAVED} {DONE}"),
        ({"warnings": ["a", "b"]}, OURS, f"{SAVED} Read the 2 warnings."),
        ({"measured_error": 0.3}, OURS, f"{SAVED} The error is high: look at the result, or lower sparsity."),
        ({"sparsity_reached": 0.55}, OURS, f"{SAVED} {ADDED} {DONE}"),
        ({"setup_seconds": 20}, OURS, f"{SAVED} This run also spent 20.0 s on compiling and timing kernels. {DONE}"),
        (SLOWER, OURS, f"{LOST} Try mode auto."),
        (SLOWER | {"settings": {"mode": "auto", "strict": False}}, OURS, f"{LOST} Run without the patch."),
        (SLOWER | {"settings": {"mode": "int8", "strict": True}}, OURS, f"{LOST} Turn strict off."),
        (
            {"sampling_speed_up": 0.99},
            OURS,
            f"No time was saved: sampling ran about as fast as without the patch. {DONE}",
        ),
        (UNKNOWN, OURS, f"The time saved was not measured. {DONE}"),
        (UNKNOWN | FORECAST, OURS, f"Forecasting saved about 4.0 s. The kernels' saving was not measured. {DONE}"),
        (UNKNOWN | FORECAST, SIMULATED, f"No saving was measured: the kernels were only simulated. {DONE}"),
        ({}, [], f"Nothing was sped up: the patch handed every attention call back. {DONE}"),
        (
            {"kernels": [], "warnings": ["a"]},
            [],
            "Nothing was sped up: no attention call reached the patch. Read the warning.",
        ),
    ],
)
def test_it_claims_only_what_was_measured(facts, kernels, line):
    assert summary(FACTS | facts, kernels) == line


def test_a_model_that_was_trained_with_sla_is_never_told_to_leave_it():
    assert summary(FACTS | SLOWER, OURS, is_trained=True) == f"{LOST} {DONE}"
