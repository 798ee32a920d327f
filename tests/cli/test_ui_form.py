"""The conversion of a workflow saved from the editor, on small graphs."""

import copy
import datetime
import json

import pytest

from attention_patch.cli.run.ui_form import convert, stored, to_prompt
from attention_patch.cli.run.workflow import RunError

MUTED, BYPASSED = 2, 4
IMAGE = ["IMAGE", {}]
MATCHING = ["COMFY_MATCHTYPE_V3", {"template": {"allowed_types": "*", "template_id": "t"}}]
CODECS = [{"key": "auto", "inputs": {}}, {"key": "h264", "inputs": {"required": {"crf": ["INT", {"default": 23}]}}}]


def definition(required, optional=None, **others):
    return {"input": {"required": required, "optional": optional or {}}, "python_module": "nodes", **others}


OBJECT_INFO = {
    "Load": definition({"image": [["a.png", "b.png"], {"image_upload": True}]}, display_name="Load Image"),
    "Sample": definition(
        {"image": IMAGE, "seed": ["INT", {}], "steps": ["INT", {"default": 20}]},
        {"text": ["STRING", {"dynamicPrompts": True}], "fast": ["BOOLEAN", {"default": True}]},
    ),
    "Blend": definition({"mask": ["MASK", {}], "first": IMAGE, "second": IMAGE}),
    "Switch": definition({"on_false": MATCHING, "on_true": MATCHING}),
    "Batch": definition({"images": ["COMFY_AUTOGROW_V3", {}]}),
    "Encode": definition({"codec": ["COMFY_DYNAMICCOMBO_V3", {"options": CODECS}], "fps": ["FLOAT", {}]}),
    "Forced": definition({"text": ["STRING", {"forceInput": True}], "count": ["INT", {}]}),
    "Save": definition({"image": IMAGE, "filename_prefix": ["STRING", {"default": "out"}]}, output_node=True),
    "Curve": definition({"curve": ["CURVE", {}]}),
    "Seed (rgthree)": definition({"seed": ["INT", {"control_after_generate": False}]}, python_module="custom_nodes.rg"),
    "Webcam": definition({"image": ["WEBCAM", {}]}),
    "Stack": definition({"count": ["INT", {}]}, python_module="custom_nodes.stack"),
    "CustomCombo": definition({"choice": ["COMBO", {"options": []}]}),
    "Power Lora Loader (rgthree)": definition({}, python_module="custom_nodes.rgthree"),
    "VHS_LoadVideo": definition(
        {
            "custom_width": ["INT", {"widgetType": "VHSINT"}],
            "custom_height": ["INT", {}],
            "format": [["gif", "mp4"], {"formats": {"mp4": [["crf", "INT", {"default": 19}]]}}],
        },
        python_module="custom_nodes.videohelpersuite",
    ),
    "AttentionPatch": definition(
        {"mode": [["auto", "sla"]]},
        {
            "sparse_start": ["FLOAT", {"default": 0.0}],
            "max_error": ["FLOAT", {"default": 0.05}],
            "references": [["sparse", "exact"]],
            "forecast": ["FLOAT", {"default": 0.0}],
        },
    ),
}


def node(node_id, kind, values=None, links=None, **others):
    """`links` gives each input's origin as a node's id, or as (id, slot). Inside a subgraph, -10 is its inputs."""
    inputs = [{"name": name, "type": "IMAGE", "link": origin} for name, origin in (links or {}).items()]
    outputs = [{"type": "IMAGE"}]
    return {"id": node_id, "type": kind, "widgets_values": values, "inputs": inputs, "outputs": outputs, **others}


def graph(*nodes, subgraphs=()):
    nodes, links = copy.deepcopy(list(nodes)), []
    for target in nodes:
        for index, slot in enumerate(target["inputs"]):
            if slot["link"] is not None:
                origin = slot["link"] if isinstance(slot["link"], tuple) else (slot["link"], 0)
                slot["link"] = len(links) + 1
                links.append([slot["link"], *origin, target["id"], index, slot["type"]])
    return {"nodes": nodes, "links": links, "definitions": {"subgraphs": list(subgraphs)}}


def subgraph(name, inputs, *nodes):
    """Its one output is that of its last node. Its links are objects, as in the newer schema."""
    inside = graph(*nodes)
    links = [dict(zip(("id", "origin_id", "origin_slot"), link, strict=False)) for link in inside["links"]]
    links.append({"id": 99, "origin_id": nodes[-1]["id"], "origin_slot": 0})
    ports = {"inputs": [{"name": port, "type": "*"} for port in inputs], "outputs": [{"linkIds": [99]}]}
    return {"id": name, "name": name, "nodes": inside["nodes"], "links": links, **ports}


def saving(*nodes, subgraphs=()):
    return graph(*nodes, node(9, "Save", links={"image": nodes[-1]["id"]}), subgraphs=subgraphs)


def inputs_of(saved):
    return {node_id: entry["inputs"] for node_id, entry in to_prompt(saved, OBJECT_INFO).items()}


LOAD = node(1, "Load", ["b.png", "image"])
OTHER = node(2, "Load", ["a.png", "image"])
VALUES = [7, "fixed", 4, "a cat", False]
SAMPLED = {"seed": 7, "steps": 4, "text": "a cat", "fast": False}
PROMOTING = subgraph(
    "Inner", ["image", "count"], node(5, "Sample", VALUES, {"image": (-10, 0), "steps": (-10, 1)}, title="Sampler")
)


def test_a_plain_graph():
    saved = saving(LOAD, node(3, "Note", ["Hello"]), node(5, "Sample", VALUES, {"image": 1}, title="Mine"))
    before = copy.deepcopy(saved)
    assert to_prompt(saved, OBJECT_INFO) == {
        "1": {"class_type": "Load", "inputs": {"image": "b.png"}, "_meta": {"title": "Load Image"}},
        "5": {"class_type": "Sample", "inputs": {**SAMPLED, "image": ["1", 0]}, "_meta": {"title": "Mine"}},
        "9": {
            "class_type": "Save",
            "inputs": {"filename_prefix": "out", "image": ["5", 0]},
            "_meta": {"title": "Save"},
        },
    }
    assert saved == before


FORMAT_1_PATCH = {"mode": "sla", "sparse_start": 0.2, "max_error": 0, "references": "exact", "forecast": 0}
LORA = {"on": True, "lora": "a", "strength": 0.5}


@pytest.mark.parametrize(
    ("kind", "values", "wanted"),
    [
        ("Sample", [7, "randomize"], {"seed": 7, "steps": 20, "text": "", "fast": True}),
        ("Sample", [7, True, 4, "a cat", False, "of a newer version"], SAMPLED),
        ("Sample", SAMPLED, SAMPLED),
        ("Sample", {str(index): value for index, value in enumerate(VALUES)}, SAMPLED),
        ("Sample", [7, "fixed", "auto", "a cat", False], SAMPLED | {"steps": "auto"}),
        ("Sample", [7, "fixed", 4, r"a {cat|{cat}} \{/* big */\}// x", False], SAMPLED | {"text": "a cat {}"}),
        ("Load", [None], {"image": "a.png"}),
        ("Encode", ["h264", 11, 24], {"codec": "h264", "codec.crf": 11, "fps": 24}),
        ("Encode", ["auto", 24], {"codec": "auto", "fps": 24}),
        ("Curve", [{"points": [[0, 1]]}], {"curve": {"__type__": "CURVE", "__value__": {"points": [[0, 1]]}}}),
        ("Seed (rgthree)", [7, "", "", "okay"], {"seed": 7}),
        ("Forced", ["", 3], {"count": 3}),
        ("Forced", [3], {"count": 3}),
        ("CustomCombo", ["b", 1, "a", "b"], {"choice": "b", "index": 1, "option1": "a", "option2": "b", "option3": ""}),
        ("Stack", [2, None, ""], {"count": 2}),
        ("Power Lora Loader (rgthree)", [{}, LORA | {"strengthTwo": 2}, ""], {"lora_1": LORA}),
        (
            "VHS_LoadVideo",
            {"force_size": "256x?", "custom_height": 512, "format": "mp4", "crf": 9, "videopreview": {"hidden": True}},
            {"custom_width": 256, "custom_height": 0, "format": "mp4", "crf": 9},
        ),
        ("AttentionPatch", ["sla", 0.2], FORMAT_1_PATCH),
        ("AttentionPatch", ["sla", 0.1, ""], FORMAT_1_PATCH | {"sparse_start": 0.1}),
        (
            "AttentionPatch",
            ["sla", 0, 0.1, "sparse", ""],
            {"mode": "sla", "sparse_start": 0, "max_error": 0.1, "references": "sparse", "forecast": 0},
        ),
    ],
)
def test_saved_values_reach_their_inputs(kind, values, wanted):
    assert inputs_of(saving(node(1, kind, values, {"image": None} if kind == "Sample" else {})))["1"] == wanted


@pytest.mark.parametrize(
    "named",
    [
        {"codec": "auto", "since removed": 1, "fps": 24},
        {"codec": "auto", "frame_rate": 24},
    ],
)
def test_names_saved_beside_the_values_survive_a_change_of_the_node(named):
    saved = saving(node(1, "Encode", list(named.values()), widgets_values_named=named))
    assert inputs_of(saved)["1"] == {"codec": "auto", "fps": 24}


def test_an_edited_list_counts_for_more_than_the_names():
    saved = saving(node(1, "Encode", ["auto", 30], widgets_values_named={"codec": "auto", "fps": 24}))
    assert inputs_of(saved)["1"]["fps"] == 30


def test_a_server_may_name_the_former_order_of_its_widgets():
    reordered = {"Encode": OBJECT_INFO["Encode"] | {"fallbackWidgetsValuesNames": ["fps", "codec"]}}
    assert to_prompt(graph(node(1, "Encode", [24, "auto"])), reordered)["1"]["inputs"] == {"codec": "auto", "fps": 24}


def test_whole_numbers_written_with_a_decimal_point():
    saved = saving(LOAD, node(3, "Sample", VALUES, {"image": 1}, mode=0))
    assert inputs_of(json.loads(json.dumps(saved), parse_int=float)) == inputs_of(saved)


def test_patterns_in_a_file_name():
    saved = graph(LOAD, node(9, "Save", ["%date:yyyy%/%Load.image%_%width%"], {"image": 1}))
    assert inputs_of(saved)["9"]["filename_prefix"] == f"{datetime.date.today().year}/b.png_%width%"


def test_a_primitive_overrides_the_widget():
    saved = saving(node(1, "PrimitiveNode", [30, "fixed"]), node(5, "Sample", VALUES, {"image": None, "steps": 1}))
    assert inputs_of(saved)["5"] == SAMPLED | {"steps": 30}


def test_growing_inputs():
    saved = saving(LOAD, OTHER, node(3, "Batch", links={"images.image0": 2, "images.image1": 1, "images.image2": None}))
    assert inputs_of(saved)["3"] == {"images.image0": ["2", 0], "images.image1": ["1", 0]}


@pytest.mark.parametrize(
    ("between", "source"),
    [
        ([node(3, "Reroute", links={"": 2}), node(4, "Reroute", links={"": 3})], "2"),
        ([node(3, "SetNode", ["x"], {"IMAGE": 2}), node(4, "GetNode", ["x"])], "2"),
        ([node(3, "Blend", links={"second": 1, "first": 2}, mode=BYPASSED)], "2"),
        ([node(3, "Blend", links={"first": None, "second": 1}, mode=BYPASSED)], None),
        ([node(3, "Not installed", links={"image": 2}, mode=BYPASSED)], "2"),
        ([node(3, "Inner", links={"image": 2}, mode=BYPASSED)], "2"),
        ([node(3, "Inner", links={"image": 2}, mode=MUTED)], None),
        ([node(3, "Blend", links={"first": 2}, mode=MUTED)], None),
    ],
)
def test_a_link_is_followed_to_its_source(between, source):
    inputs = inputs_of(saving(LOAD, OTHER, *between, subgraphs=[PROMOTING]))
    assert inputs.keys() == {"1", "2", "9"}
    assert inputs["9"].get("image") == (source and [source, 0])


def test_a_switch_takes_only_its_own_type_through_a_bypassed_node():
    blend = node(3, "Blend", links={"mask": 1, "first": 2}, mode=BYPASSED)
    assert inputs_of(saving(LOAD, OTHER, blend, node(4, "Switch", links={"on_true": 3})))["4"] == {"on_true": ["2", 0]}


def test_each_instance_of_a_subgraph_has_its_own_values():
    instances = node(2, "Inner", [8], {"image": 1}), node(3, "Inner", [], {"image": 2})
    inputs = inputs_of(saving(LOAD, *instances, subgraphs=[PROMOTING]))
    assert inputs["2:5"] == SAMPLED | {"steps": 8, "image": ["1", 0]}
    assert inputs["3:5"] == SAMPLED | {"image": ["2:5", 0]}
    assert inputs["9"]["image"] == ["3:5", 0]


def test_nested_subgraphs():
    outer = subgraph("Outer", ["n", "picture"], node(4, "Inner", [8], {"image": (-10, 1), "count": (-10, 0)}))
    inputs = inputs_of(saving(LOAD, node(2, "Outer", [12], {"picture": 1}), subgraphs=[outer, PROMOTING]))
    assert inputs["2:4:5"] == SAMPLED | {"steps": 12, "image": ["1", 0]}
    assert inputs["9"]["image"] == ["2:4:5", 0]


def test_an_id_that_repeats_in_a_subgraph_is_renumbered_as_in_the_editor():
    saved = saving(node(5, "Inner"), subgraphs=[PROMOTING]) | {"last_node_id": 9}
    assert inputs_of(saved).keys() == {"5:10", "9"}


def proxying(node_id, kind, values, *proxies):
    return node(node_id, kind, values, properties={"proxyWidgets": [list(proxy) for proxy in proxies]})


def test_the_proxies_of_older_editors():
    proxies = ("5", "seed"), ("5", "control_after_generate"), ("5", "fast"), ("77", "gone"), ("-1", "count")
    first, second = proxying(2, "Inner", [1, "fixed", None, 0, 8], *proxies), proxying(3, "Inner", [], *proxies)
    inputs = inputs_of(saving(first, second, subgraphs=[PROMOTING]))
    assert (inputs["2:5"], inputs["3:5"]) == (SAMPLED | {"seed": 1, "steps": 8}, SAMPLED)


@pytest.mark.parametrize("proxy", [("4", "6: seed"), ("4", "seed", "6")])
def test_a_proxy_of_a_proxy(proxy):
    two = subgraph("Two", [], *(node(node_id, "Sample", VALUES, {"image": None}) for node_id in (5, 6)))
    outer = subgraph("Outer", [], proxying(4, "Two", [], ("5", "seed"), ("6", "seed")))
    inputs = inputs_of(saving(proxying(2, "Outer", [1], proxy), subgraphs=[outer, two]))
    assert (inputs["2:4:5"]["seed"], inputs["2:4:6"]["seed"]) == (7, 1)


def test_a_value_that_the_editor_set_aside():
    properties = {"proxyWidgetErrorQuarantine": [{"originalEntry": ["-1", "count"], "hostValue": 6}]}
    assert inputs_of(saving(node(2, "Inner", [8], properties=properties), subgraphs=[PROMOTING]))["2:5"]["steps"] == 6


def test_a_promoted_combo_brings_the_inputs_that_it_reveals():
    inner = subgraph("Inner", ["kind"], node(5, "Encode", ["auto", 24], {"codec": (-10, 0)}))
    instance = node(2, "Inner", ["h264", 11], widgets_values_named={"kind": "h264", "kind.crf": 11})
    assert inputs_of(saving(instance, subgraphs=[inner]))["2:5"] == {"codec": "h264", "codec.crf": 11, "fps": 24}


def test_the_widget_of_a_bypassed_unknown_node_keeps_its_place_on_the_instance():
    unknown = node(4, "Not installed", [1], {"level": (-10, 0)}, mode=BYPASSED)
    unknown["inputs"][0]["widget"] = {"name": "level"}
    inner = subgraph("Inner", ["level", "count"], unknown, node(5, "Sample", VALUES, {"image": 4, "steps": (-10, 1)}))
    inner["nodes"][0]["inputs"][0]["type"] = "INT"
    assert inputs_of(saving(node(2, "Inner", [1, 8]), subgraphs=[inner]))["2:5"] == SAMPLED | {"steps": 8}


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (node(3, "Not installed"), "no node of this type"),
        (node(3, "workflow>Group"), "group node"),
        (node(3, "Anything Everywhere", links={"anything": 1}), "links it to other nodes"),
        (node(3, "Webcam"), "filled in by a script"),
        (node(3, "Stack", [2, "a.safetensors"]), "a.safetensors"),
        (node(3, "Stack", {"count": 2, "lora_1": "a.safetensors"}), "a.safetensors"),
        (node(3, "Stack", [2, 0.5], widgets_values_named={"count": 2, "strength_1": 0.5}), "0.5"),
        (node(3, "Sample", [7, 4, "a cat"], {"image": 1}), "control after generate"),
        (node(3, "Sample", [7, "fixed", 0.5], {"image": 1}), "does not fit the input steps"),
        (node(3, "Sample", [7, "fixed", 4, "", "a cat"], {"image": 1}), "does not fit the input fast"),
        (node(3, "Encode", ["av1", 11, 24]), "does not fit the input codec"),
        (node(3, "Blend", links={"mask": None, "first": 77, "second": None}), "comes from nowhere"),
        (node(3, "GetNode", ["x"]), "no Set node is named 'x'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_node_and_the_cause(faulty, cause):
    with pytest.raises(RunError) as refusal:
        to_prompt(saving(LOAD, faulty | {"title": "Mine"}), OBJECT_INFO)
    assert f'node "Mine" ({faulty["type"]}, id 3)' in str(refusal.value) and cause in str(refusal.value)


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (saving(node(2, "In"), subgraphs=[subgraph("In", [], node(5, "Lost"))]), r'"Lost" \(Lost, id 2:5\)'),
        (saving(node(2, "In"), subgraphs=[subgraph("In", [], node(5, "In"))]), "contains itself"),
        (saving(node(2, "Inner", [8, 9]), subgraphs=[PROMOTING]), r"\(subgraph, id 2\).*2 saved values"),
        (saving(node(2, "Reroute", links={"": 2})), "runs in a circle"),
        (saving(LOAD, LOAD), "the same id"),
        (graph(LOAD, node(2, "Unknown saver", links={"image": 1})), "Unknown saver"),
        (graph(node(2, "Webcam")), "Webcam"),
        (graph(LOAD | {"mode": MUTED}), "no node to run"),
        ({"nodes": [{"id": 1}]}, "node 1 .* has no type"),
        ({"nodes": [], "links": [[1, 2]]}, "is not a link"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_graph_that_cannot_run_is_refused(saved, words):
    with pytest.raises(RunError, match=words):
        to_prompt(saved, OBJECT_INFO)


def test_a_faulty_node_that_no_output_needs_is_left_out():
    assert inputs_of(saving(node(2, "Webcam"), node(3, "A pack's label"), LOAD)).keys() == {"1", "9"}


def patched(prompt, user):
    prompt["20"] = {"class_type": "Blend", "inputs": {"first": prompt[user]["inputs"]["image"], "second": ["1", 0]}}
    prompt[user]["inputs"]["image"] = ["20", 0]


def setting(node_id, **inputs):
    return lambda prompt: prompt[node_id]["inputs"].update(inputs)


def chain(*nodes):
    return saving(LOAD, node(30, "Note", ["Mine"]), *nodes, subgraphs=[PROMOTING])


SAMPLE = node(3, "Sample", VALUES, {"image": 1})
TWICE = chain(node(2, "Inner", [8], {"image": 1}), node(3, "Inner", [], {"image": 2}))
SHARED = chain(
    node(2, "PrimitiveNode", [30, "fixed"]),
    node(3, "Sample", VALUES, {"image": 1, "steps": 2}),
    node(4, "Sample", VALUES, {"image": 3, "steps": 2}),
)


@pytest.mark.parametrize(
    ("saved", "change", "keeps_its_nodes"),
    [
        (chain(SAMPLE), setting("3", text="{a|b} on http://x/*.png"), True),
        (chain(node(3, "Sample", [7], {"image": 1})), setting("3", fast=False), True),
        (chain(node(3, "Sample", [7, "fixed", 4, "{red|red}"], {"image": 1})), setting("3"), True),
        (chain(node(3, "Encode", ["auto", 24])), setting("3", **{"codec": "h264", "codec.crf": 9}), True),
        (chain(node(3, "VHS_LoadVideo", {"force_size": "256x?"})), setting("3", custom_width=64), True),
        (chain(node(3, "Power Lora Loader (rgthree)", [{}, LORA])), setting("3", lora_1=LORA | {"on": False}), True),
        (chain(node(3, "AttentionPatch", ["sla", 0.2])), setting("3", forecast=0.5), True),
        (chain(proxying(3, "Inner", [], ("-1", "count"), ("5", "seed"))), setting("3:5", seed=1), True),
        (chain(SAMPLE), lambda prompt: patched(prompt, "3"), True),
        (SHARED, setting("4", steps=5), True),
        (TWICE, setting("3:5", steps=5), True),
        (TWICE, setting("3:5", seed=5), False),
        (TWICE, lambda prompt: patched(prompt, "3:5"), False),
    ],
)
def test_the_stored_copy_converts_to_what_ran(saved, change, keeps_its_nodes):
    before = copy.deepcopy(saved)
    change(prompt := to_prompt(saved, OBJECT_INFO))
    copied = stored.matching(saved, prompt, OBJECT_INFO)
    assert inputs_of(copied) == {node_id: entry["inputs"] for node_id, entry in prompt.items()}
    assert not convert(copied, OBJECT_INFO).choices and saved == before
    was, now = ({each["id"] for each in workflow["nodes"]} for workflow in (saved, copied))
    assert 30 in now and (was <= now) == keeps_its_nodes


def test_no_copy_is_stored_that_would_differ():
    saved = chain(node(3, "Forced", [3]))
    setting("3", text="for a socket")(prompt := to_prompt(saved, OBJECT_INFO))
    assert stored.matching(saved, prompt, OBJECT_INFO) is None


def nested(levels, instances, *innermost):
    def level(number):
        return subgraph(f"S{number}", [], *(node(at, f"S{number + 1}") for at in range(instances)))

    return saving(node(1, "S0"), subgraphs=[*map(level, range(levels)), subgraph(f"S{levels}", [], *innermost)])


def sharing(kind, text, user):
    return graph(node(0, kind, [text]), *(copy.deepcopy(user) | {"id": at} for at in range(1, 100)))


@pytest.mark.parametrize(
    ("saved", "limit"),
    [
        (lambda: nested(16, 2, LOAD), "10,000 nodes"),
        (lambda: nested(24, 1, LOAD), "20 levels of subgraph"),
        (lambda: nested(7, 2, node(1, "Load", ["x" * 2**20])), "64 MB"),
        (lambda: nested(7, 2, node(1, "Load", [[0] * 10**4])), "1,000,000 values"),
        (lambda: sharing("PrimitiveNode", "x" * 2**20, node(1, "Sample", [], {"image": None, "text": 0})), "64 MB"),
        (lambda: sharing("Load", "x" * 2**20, node(1, "Save", ["%Load.image%"], {"image": 0})), "64 MB"),
        (lambda: saving(node(1, "S"), subgraphs=[subgraph("S", map(str, range(1001)), LOAD)]), "1,000 inputs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_small_file_that_would_expand_too_far_is_refused(saved, limit):
    with pytest.raises(RunError, match=f"past the limit of {limit}"):
        to_prompt(saved(), OBJECT_INFO)


def places(part):
    """Every value in the JSON, as its container and its key there."""
    if isinstance(part, dict | list):
        for key in list(part) if isinstance(part, dict) else range(len(part)):
            yield part, key
            yield from places(part[key])


def test_damage_anywhere_gives_a_message_and_no_traceback():
    nodes = [
        node(3, "PrimitiveNode", ["%Load.image%"], properties={"Run widget replace on values": True}),
        node(4, "CustomCombo", ["a", 0, "a"], widgets_values_named={}),
        node(6, "VHS_LoadVideo", {"force_size": "256x?", "format": "mp4"}),
        node(7, "Sample", VALUES, {"image": 1, "text": 3}, mode=0, title="Mine"),
        node(8, "Inner", [8], {"image": 7}, widgets_values_named={"count": 8}),
        proxying(2, "Inner", [1], ("5", "seed")),
    ]
    saved = saving(LOAD, *nodes, subgraphs=[copy.deepcopy(PROMOTING)])
    messages = []
    for container, key in list(places(saved)):
        whole = container[key]
        for container[key] in (None, True, -1, 0.5, float("nan"), "x", [], [[]], {}, {"0": {}}):
            try:
                to_prompt(saved, OBJECT_INFO)
            except RunError as error:
                messages.append(str(error))
        container[key] = whole
    assert any("is damaged" in message for message in messages)
