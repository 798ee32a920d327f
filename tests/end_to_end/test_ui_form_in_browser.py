"""The command's conversion of a saved workflow, against Export (API) of the real front ends."""

import itertools
import json

import pytest
from editor import QUIET_SETTINGS, editing
from host import ON_SERVER, WORKFLOWS, needs, ui_form
from release_surface import RECORDED

from attention_patch.cli.run import patches, sweeps
from attention_patch.cli.run.node_types import NodeTypes
from attention_patch.cli.run.ui_form import stored, to_prompt
from attention_patch.cli.run.workflow import all_inputs
from tools.comfyui.web_packages import NEWEST_FRONT_END, official_templates

pytestmark = pytest.mark.on_change(
    "Chromium",
    files=["cli/run/**/*.py", "workflows/*.json", "web/migration.js", "tools/comfyui/pinned.py"],
    values=NEWEST_FRONT_END,
)
RELEASED = sorted((RECORDED / "workflows").glob("*.json"))
OFFICIAL = (
    "video_hunyuan_video_1.5_720p_i2v",
    "video_ltx2_t2v",
    "video_minimax_h3_r2v",
    "video_minimax_h3_t2v",
    "video_wan2_2_14B_flf2v",
    "video_wan2_2_14B_i2v",
    "video_wan_vace_outpainting",
    "video_wanmove_480p",
)
"""Between them: promoted widgets in both forms, switches, bypassed nodes, primitives, reroutes and growing inputs."""
BYPASSED = 4


class Comparison:
    def __init__(self, front_end, editor, types):
        self.front_end, self.editor, self.types, self.object_info = front_end, editor, types, types.object_info

    def load(self, saved):
        self.editor.do("await app.loadGraphData(a[0], true, false, 'test', {skipAssetScans: true});", saved)
        # A switch takes the type of its links a frame later.
        self.editor.do("await new Promise(requestAnimationFrame);")

    def check(self, saved=None):
        """Converts what the editor saves now, and also the file that it has loaded. Returns the export."""
        exported = json.loads(self.editor.do("return JSON.stringify(await app.graphToPrompt());"))
        wanted = without_titles(exported["output"])
        for workflow in filter(None, (saved, exported["workflow"])):
            assert without_titles(to_prompt(workflow, self.object_info)) == wanted
        return wanted


def without_titles(prompt):
    return {node_id: (node["class_type"], node["inputs"]) for node_id, node in prompt.items()}


def official(name):
    return json.loads((official_templates() / f"{name}.json").read_bytes())


@pytest.fixture(scope="module", params=[pytest.param(name, marks=ON_SERVER[name]) for name in ("pinned", "newest")])
def comparison(request, browser, front_end):
    comfyui = front_end(request.param, QUIET_SETTINGS)
    needs(comfyui, "0.30.0")
    with editing(browser, comfyui) as editor:
        # Drawing would take most of the time.
        editor.open().do("app.canvas.pause_rendering = true;")
        yield Comparison(request.param, editor, NodeTypes(comfyui))


@pytest.mark.parametrize("name", WORKFLOWS)
def test_our_template(comparison, name):
    comparison.load(ui_form(name))
    comparison.check(ui_form(name))


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_a_workflow_saved_with_the_release(comparison, path):
    saved = json.loads(path.read_bytes())
    comparison.load(saved)
    comparison.check(saved)


@pytest.mark.parametrize("name", OFFICIAL)
def test_an_official_template(comparison, name):
    comparison.load(official(name))
    comparison.check(official(name))


@pytest.mark.parametrize("name", ["video_ltx2_t2v", "video_minimax_h3_t2v", "video_wan2_2_14B_i2v"])
@pytest.mark.parametrize("first", range(2))
def test_an_official_template_with_every_third_node_of_its_subgraph_bypassed(comparison, name, first):
    saved = official(name)
    for node in itertools.islice(saved["definitions"]["subgraphs"][0]["nodes"], first, None, 3):
        node["mode"] = BYPASSED
    comparison.load(saved)
    comparison.check()


@pytest.mark.parametrize(
    ("name", "adds_nodes"),
    [("video_wan_vace_outpainting", True), ("video_ltx2_t2v", False), ("video_wan2_2_14B_i2v", True)],
    ids=["top graph", "promoted values", "unpacked"],
)
def test_the_copy_in_the_outputs_opens_as_what_ran(comparison, name, adds_nodes):
    prompt = to_prompt(official(name), comparison.object_info)
    if adds_nodes:
        sweeps.ensure_swept(prompt, comparison.types, [str(node["id"]) for node in official(name)["nodes"]])
        patches.set_forecast(prompt, 0.5, comparison.types)
    for node_id, key, value in all_inputs(prompt):
        if key in ("seed", "noise_seed", "text") and not isinstance(value, list):
            prompt[node_id]["inputs"][key] = "{a|b} on http://x/*.png" if key == "text" else value + 1
    comparison.load(stored.matching(official(name), prompt, comparison.object_info))
    assert comparison.check() == without_titles(prompt)


def test_a_curve(comparison):
    comparison.load({"nodes": [], "links": [], "version": 0.4})
    comparison.editor.add("CurveEditor", 0, 0)
    exported = json.loads(comparison.editor.do("return JSON.stringify(await app.graphToPrompt());"))
    (converted,) = to_prompt(exported["workflow"], comparison.object_info).values()
    (wanted,) = exported["output"].values()
    # The pinned front end leaves the wrapper out, and the server takes both forms.
    curve = wanted["inputs"]["curve"]
    assert converted["inputs"]["curve"] == {"__type__": "CURVE", "__value__": curve.get("__value__", curve)}
    assert ("__type__" in curve) == (comparison.front_end == "newest")


@pytest.mark.parametrize("rates", [[11], [5, 11]], ids=["one subgraph", "two subgraphs"])
def test_a_promoted_combo_with_the_inputs_that_it_reveals(comparison, rates):
    comparison.load({"nodes": [], "links": [], "version": 0.4})
    comparison.editor.do(
        """
        let host = LiteGraph.createNode("SaveVideo");
        app.rootGraph.add(host);
        for (const crf of a[0]) {
            host = app.rootGraph.convertToSubgraph(new Set([host])).node;
            const inner = host.subgraph.nodes[0];
            for (const name of ["codec", "filename_prefix"]) {
                const slot = inner.inputs.find(input => input.name == name);
                host.subgraph.addInput(name, slot.type).connect(slot, inner);
            }
            const chosen = {codec: "h264", "codec.encoding": "re-encode", "codec.encoding.crf": crf};
            for (const [name, value] of Object.entries({...chosen, filename_prefix: `at ${crf}`})) {
                const widget = host.widgets.find(widget => widget.name == name);
                if (widget) widget.value = value;
            }
        }
    """,
        rates,
    )
    ((_, inputs),) = comparison.check().values()
    assert (inputs["codec"], inputs["filename_prefix"]) == ("h264", "at 11")
    # The pinned front end promotes the combo alone, and the newest hands the rest down through one subgraph only.
    is_handed_down = comparison.front_end == "newest" and len(rates) == 1
    assert inputs.get("codec.encoding.crf") == (11 if is_handed_down else None)
