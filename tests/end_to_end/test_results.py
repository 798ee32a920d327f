"""The routes from which a page reads what ran, in a real ComfyUI."""

import uuid

import pytest
from host import BACKEND, insert

from attention_patch.cli.run.workflow import RunError
from attention_patch.runtime.bounded import LIMIT
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("results")
VIDEO = wan.Video(128, 128, 9, steps=2)


def workflow(**patch):
    nodes = wan.workflow(VIDEO, **patch)
    inputs = {"model": [wan.PATCH, 0], "samples": [wan.SAMPLER, 0]}
    return nodes | {"report": {"class_type": "AttentionPatchReport", "inputs": inputs}}


def results(comfyui, nodes):
    prompt_id = comfyui.queue(nodes)
    comfyui.wait(prompt_id, 300)
    return prompt_id, comfyui.ask(f"/attention_patch/results/{prompt_id}")


def kernels(result):
    return [row["kernel"] for row in result["report"]["kernels"]]


def test_each_prompt_keeps_its_own_results(comfyui):
    first_id, first = results(comfyui, workflow(mode="sage2"))
    _, second = results(comfyui, workflow(mode="int8"))
    assert comfyui.ask(f"/attention_patch/results/{first_id}") == first
    for found, mode in ((first, "sage2"), (second, "int8")):
        assert found["state"] == "finished"
        assert kernels(found["nodes"][wan.PATCH]) == kernels(found["nodes"]["report"]) == [f"{mode} on {BACKEND}"]
        assert wan.SAMPLER in found["nodes"][wan.PATCH]["depends_on"]
        assert found["nodes"]["report"]["report"]["speed_up"] is None


def test_a_cached_report_is_a_result_too(comfyui):
    nodes = workflow(mode="sage2")
    (_, ran), (_, cached) = results(comfyui, nodes), results(comfyui, nodes)
    assert cached["nodes"] == {"report": ran["nodes"]["report"]}


def test_a_failed_and_an_unknown_prompt(comfyui):
    _, found = results(comfyui, insert(workflow(mode="sage2"), wan.SHIFT, "Spoil", where="error"))
    assert found["state"] == "failed" and "report" not in found["nodes"]
    assert found["nodes"][wan.PATCH]["report"]["summary"] == "The run did not finish."
    _, found = results(
        comfyui, insert(workflow(mode="sage2", strict=True), wan.SHIFT, "OtherAttention", manner="replace")
    )
    assert found["nodes"][wan.PATCH]["error"].startswith("Never called: a later node replaced this patch")
    assert comfyui.ask(f"/attention_patch/results/{uuid.uuid4()}") == {"state": "unknown", "nodes": {}}


def test_only_sla_stops_for_the_inputs_that_the_other_modes_hide(comfyui):
    hidden = {"dense_blocks": "all of them", "sparse_start": 0.9, "sparse_end": 0.1}
    assert results(comfyui, workflow(mode="auto", **hidden))[1]["state"] == "finished"
    with pytest.raises(RunError, match="dense_blocks"):
        comfyui.run(workflow(mode="sla", **hidden))


def test_new_node_ids_do_not_grow_the_status(comfyui):
    for number in range(LIMIT + 3):
        nodes = wan.workflow(wan.Video(16, 16, 1, steps=1), mode="dense")
        nodes[f"patch {number}"] = nodes.pop(wan.PATCH)
        nodes[wan.SHIFT]["inputs"]["model"] = [f"patch {number}", 0]
        comfyui.queue(nodes)
    comfyui.run(wan.workflow(wan.Video(16, 16, 1, steps=1)))
    status = comfyui.ask("/attention_patch/status")
    for store in ("nodes", "warnings", "reports"):
        assert list(status[store]) == [f"patch {number}" for number in range(3, LIMIT + 3)]
