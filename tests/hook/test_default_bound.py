"""The max_error that a patch has unless the user sets another."""

from dataclasses import replace

import pytest
import torch
from newest_host import DEVICE, LINEAR_SIGMAS
from sparse_inputs import loud_rope, smooth

from attention_patch.kernels.cards import card_of
from attention_patch.kernels.testing import fp64
from attention_patch.nodes.hook.override import Override
from attention_patch.nodes.models.linear_branches import LinearBranches
from attention_patch.runtime.report import verdict
from attention_patch.runtime.report.run_report import report
from attention_patch.runtime.settings import Settings

SIDE = 48
DEFAULT = Settings("sla", strict=True)
pytestmark = pytest.mark.usefixtures("on_reference")


def attend(settings, inputs, branches=None):
    override = Override(settings, LINEAR_SIGMAS, DEVICE)
    run = override.begin(LINEAR_SIGMAS, DEVICE, branches)
    options = {"grid_sizes": (1, SIDE, SIDE), "block_index": 0}
    out = override(None, *inputs, 1, skip_reshape=True, skip_output_reshape=True, transformer_options=options)
    verdict.enforce_strict(run, None)
    return out, report(card_of(DEVICE), run.settings, [run], *verdict.max_error_warnings(run))


def test_a_head_that_cannot_be_sparse_is_held_to_it_and_the_first_line_says_so():
    inputs = [x.bfloat16() for x in loud_rope(SIDE, energy=0.93)]
    exact = fp64.attention(*inputs)
    free, free_facts = attend(replace(DEFAULT, max_error=0), inputs)
    bounded, facts = attend(DEFAULT, inputs)
    assert fp64.error(bounded, exact) <= Settings.max_error < fp64.error(free, exact)
    assert facts["sparsity_reached"] < facts["sparsity_planned"] == free_facts["sparsity_reached"] == 0.8
    assert f"max_error lowered the sparsity from 0.80 to {facts['sparsity_reached']:.2f}." in facts["summary"]
    assert facts["warnings"] == [] and "max_error" not in free_facts["summary"] and facts["heads_in_16_bits"] == 0


@pytest.mark.parametrize("max_error", [0, DEFAULT.max_error])
def test_the_first_line_names_a_head_in_16_bits_and_does_not_blame_the_bound(max_error):
    q, k, v = (x.bfloat16() for x in smooth(1, SIDE**2))
    v[:, :, ::9] *= 3000
    _, facts = attend(replace(DEFAULT, max_error=max_error), (q, k, v))
    assert (facts["heads_in_16_bits"], facts["sparsity_reached"]) == (1, 0)
    assert "100% of the heads had too many outliers for 8 bits" in facts["summary"]
    assert "max_error" not in facts["summary"]


def test_an_easy_head_keeps_its_sparsity():
    _, facts = attend(DEFAULT, [x.bfloat16() for x in smooth(1, SIDE**2)])
    assert facts["sparsity_reached"] == facts["sparsity_planned"] == 0.8
    assert facts["warnings"] == [] and "max_error" not in facts["summary"] and facts["heads_in_16_bits"] == 0


@pytest.mark.parametrize(
    ("changes", "is_trained"),
    [({"skipped": "drop"}, False), ({"regroup": False}, False), ({}, True), ({"mode": "sage2"}, False)],
    ids=["drop", "no regroup", "trained", "sage2"],
)
def test_it_yields_without_a_word_where_no_bound_can_apply(changes, is_trained):
    inputs, settings = torch.randn(3, 1, 1, SIDE**2, 64).bfloat16(), replace(DEFAULT, **changes)
    branches = LinearBranches("a file", torch.randn(1, 64, 64), torch.randn(1, 64)) if is_trained else None
    out, facts = attend(settings, inputs, branches)
    assert torch.equal(out, attend(replace(settings, max_error=0), inputs, branches)[0])
    assert [(row["kernel"], row["reason"]) for row in facts["kernels"]] == [(f"{settings.mode} on reference", None)]
    assert facts["warnings"] == [] and facts["settings"]["max_error"] == 0
