"""What the releases offered through ComfyUI: nodes, saved workflows, routes, events and their JSON."""

import asyncio
import json
import uuid

import aiohttp
import pytest
from host import NEWER_WORKFLOWS, insert, needs
from release_surface import RECORDED, lost_keys, promised, recorded

from attention_patch.cli.main import main
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("release")
NODES = promised("nodes")
SAVED = sorted(path.stem for path in (RECORDED / "workflows").glob("*.json"))
VIDEO = wan.Video(128, 128, 17, steps=2)


def declared(comfyui, node_id):
    """The node, and its inputs in the order in which workflows store them."""
    node = comfyui.ask(f"/object_info/{node_id}")[node_id]
    groups = ("required", "optional")
    return node, {name: node["input"][group][name] for group in groups for name in node["input_order"].get(group, ())}


def reporting(**optional):
    nodes = wan.workflow(VIDEO, mode="sla")
    nodes[wan.PATCH]["inputs"] = {"model": [wan.LOADER, 0], "mode": "sla", "sparsity": 0.5, **optional}
    inputs = {"model": ["timer", 0], "samples": [wan.SAMPLER, 0]}
    return nodes | {"report": {"class_type": "AttentionPatchReport", "inputs": inputs}}


def comparing():
    nodes = wan.workflow(wan.Video(128, 128, 5, steps=1))
    nodes[wan.SAMPLER]["class_type"] = "AttentionPatchCompare"
    del nodes["save"], nodes["times"]
    return nodes


async def events_of(comfyui, nodes):
    """The data of the last event of each type."""
    client, events = uuid.uuid4().hex, {}
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{comfyui.url}/ws?clientId={client}") as socket:
        await socket.receive()
        await session.post(f"{comfyui.url}/prompt", json={"prompt": nodes, "client_id": client}, raise_for_status=True)
        while events.keys().isdisjoint({"execution_success", "execution_error"}):
            message = await socket.receive(timeout=600)
            if message.type != aiohttp.WSMsgType.BINARY:
                events[message.json()["type"]] = message.json()["data"]
    return events


@pytest.mark.parametrize("node_id", NODES)
def test_inputs_keep_their_places_options_and_ranges(comfyui, node_id):
    before, (node, inputs) = NODES[node_id], declared(comfyui, node_id)
    assert list(inputs)[: len(before["inputs"])] == list(before["inputs"])
    assert set(node["input_order"]["required"]) <= set(before["required"])
    for name, facts in before["inputs"].items():
        kind, now = inputs[name]
        assert kind == facts["type"], name
        assert set(facts.get("options", ())) <= set(now.get("options", ())), name
        # The front end stores a seed's control as one more widget.
        assert now.get("control_after_generate") == facts.get("control_after_generate"), name
        if "min" in facts:
            assert now["min"] <= facts["min"] and facts["max"] <= now["max"], name


@pytest.mark.parametrize("node_id", NODES)
def test_outputs_keep_their_places(comfyui, node_id):
    before, (node, _) = NODES[node_id], declared(comfyui, node_id)
    assert node["output"][: len(before["output"])] == before["output"]
    assert node["output_name"][: len(before["output"])] == before["output_name"]
    assert node["output_node"] == before["output_node"]


@pytest.mark.parametrize("name", SAVED)
def test_a_workflow_saved_in_api_form_is_accepted(comfyui, name):
    if name in NEWER_WORKFLOWS:
        needs(comfyui, "0.30.0")
    answer = comfyui.ask("/prompt", {"prompt": recorded(f"workflows/api/{name}")})
    assert answer["prompt_id"] and answer["node_errors"] == {}


@pytest.mark.parametrize(("folder", "name"), [*(("workflows", name) for name in SAVED), ("format_2", "every_widget")])
def test_a_workflow_saved_in_ui_form_gives_each_value_to_the_same_input(comfyui, folder, name):
    api = recorded(f"{folder}/api/{name}")
    ours = [node for node in recorded(f"{folder}/{name}")["nodes"] if node["type"] in NODES]
    assert ours
    for node in ours:
        _, inputs = declared(comfyui, node["type"])
        widgets = [key for key, (kind, _) in inputs.items() if kind in ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")]
        values = [value for value in node["widgets_values"] if value not in ("fixed", "increment")]
        wanted = {key: value for key, value in api[str(node["id"])]["inputs"].items() if not isinstance(value, list)}
        assert dict(zip(widgets, values, strict=False)) == wanted


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, {}),
        ({"references": "exact"}, {}),
        ({"sparse_start": 0.2, "references": "sparse"}, {}),
        ({"sparse_start": 0.2}, {"references": "exact", "max_error": 0}),
        ({"sparse_start": 0.2, "max_error": 0.1}, {"references": "exact"}),
    ],
    ids=["neither", "no sparse_start", "both", "format 1", "format 1 with max_error"],
)
def test_an_omitted_input_gets_the_nodes_default_except_in_an_export_of_format_1(comfyui, given, meant):
    node, inputs = declared(comfyui, "AttentionPatch")
    defaults = {name: inputs[name][1]["default"] for name in node["input_order"]["optional"]} | {"dense_blocks": []}
    (facts,) = comfyui.run(reporting(**given))["report"]["attention_report"]
    assert facts["settings"].items() >= (defaults | meant | given).items()


def test_the_keys_of_the_report_and_the_status_route(comfyui):
    shown = comfyui.run(reporting())["report"]
    assert shown["attention_report"][0]["format_version"] == 1
    assert not lost_keys("report", shown)
    assert not lost_keys("status", comfyui.ask("/attention_patch/status"))


def test_the_keys_of_a_result_that_is_not_finite(comfyui):
    (facts,) = comfyui.run(insert(reporting(), wan.SHIFT, "Spoil", where="sampler"))["report"]["attention_report"]
    assert facts["not_finite"].keys() >= {"cause", "inputs_already_were", "advice"}


def test_the_keys_of_a_comparison(comfyui):
    shown = comfyui.run(comparing())[wan.SAMPLER]
    assert shown["attention_comparison"][0]["format_version"] == 1
    assert shown["attention_comparison"][0]["max_error"] == 0.05
    assert not lost_keys("compare", shown)
    assert shown["attention_comparison"][0]["recommended"].keys() >= {"setting", "inputs", "text"}


@pytest.mark.parametrize("workflow", [reporting, comparing])
def test_the_keys_of_run_and_the_results_route(comfyui, workflow, tmp_path, capsys):
    nodes = workflow()
    # The route leaves out a patch whose sampler ComfyUI had in its cache.
    nodes[wan.SAMPLER]["inputs"]["seed"] += 1
    (path := tmp_path / "workflow.json").write_text(json.dumps(nodes))
    assert main(["run", str(path), "--server", comfyui.url, "--output", str(tmp_path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["format_version"] == 1
    assert not lost_keys(f"run, {workflow.__name__}", result)
    from_route = comfyui.ask(f"/attention_patch/results/{result['prompt_id']}")
    assert not lost_keys(f"results, {workflow.__name__}", from_route)


def test_the_events(comfyui):
    events = asyncio.run(events_of(comfyui, reporting()))
    assert events["attention_patch.ran"]["node"] == wan.PATCH and events["attention_patch.ran"]["lines"]
    assert events["attention_patch.warnings"].items() >= {"node": wan.PATCH, "warnings": []}.items()
