"""What the nodes' panels show as a user works, on the pinned and the newest front end, with and without Nodes 2.0."""

import re
import uuid

import pytest
from editor import QUIET_SETTINGS, editing, expect
from host import BACKEND, ON_SERVER, SHARED_SIZE, insert, status, store, weights_with_branches

from tools.comfyui import wan
from tools.comfyui.web_packages import NEWEST_FRONT_END

TRAINED, BROKEN = "trained.safetensors", "broken.safetensors"
TRAINED_LOADER = {"class_type": "AttentionPatchLoader", "inputs": {"unet_name": TRAINED, "weight_dtype": "default"}}
REPORT, COMPARE, SPOIL = "20", "21", "22"
SAVING = re.compile(r"^((Saved|Lost) about [\d.]+ m?s: sampling (ran|took) [\d.]+ times|No time was saved)")
LOOKS = [
    ("pinned", "classic", "light"),
    ("newest", "nodes-2", "light"),
    ("pinned", "nodes-2", "dark"),
    ("newest", "classic", "dark"),
]
"""The others add nothing to the first until the scripts or a front end change."""
ON_CHANGE = pytest.mark.on_change(
    "Chromium",
    files=["web/*.js", "web/*.css", "tests/end_to_end/editor.py", "tools/comfyui/pinned.py"],
    values=NEWEST_FRONT_END,
)


def look_param(look):
    marks = [ON_SERVER[look[0]], *[ON_CHANGE] * (look != LOOKS[0])]
    return pytest.param(look, marks=marks, id="-".join(look))


@pytest.fixture(scope="module", params=[look_param(look) for look in LOOKS])
def look(request):
    return request.param


@pytest.fixture(scope="module")
def comfyui(front_end, look):
    name, nodes, theme = look
    settings = {"Comfy.VueNodes.Enabled": nodes == "nodes-2", "Comfy.ColorPalette": theme}
    server = front_end(name, QUIET_SETTINGS | settings)
    store(server, TRAINED, weights_with_branches(SHARED_SIZE)).with_name(BROKEN).write_text("<html></html>")
    return server


@pytest.fixture(scope="module")
def page(browser, comfyui):
    """One for all of a look's tests, each of which opens workflows of its own."""
    with editing(browser, comfyui) as editor:
        yield editor.open()


@pytest.fixture
def editor(page, comfyui):
    comfyui.fetch("/tests/timing", {})
    yield page
    comfyui.fetch("/tests/card", {})


def workflow(**patch):
    """With numbers for ids, as the editor makes them, and a name that no cache has seen."""
    nodes = wan.workflow(wan.Video(256, 256, 17, steps=2), **patch)
    del nodes["timer"], nodes["times"]
    nodes["9"] = nodes.pop("save")
    nodes[wan.SAMPLER]["inputs"]["model"] = [wan.SHIFT, 0]
    return insert(nodes, wan.SHIFT, "Spoil", SPOIL, where=uuid.uuid4().hex)


def show(editor, nodes, **places):
    """In a new tab, whose name is returned."""
    name = uuid.uuid4().hex[:6]
    editor.do("await app.loadApiJson(a[0], a[1]);", nodes, name)
    wait_for_tab(editor, name)
    editor.change("app.graph.nodes.forEach((n, i) => n.pos = a[0][`n${n.id}`] ?? [-3000, 300 * i]);", places)
    centre(editor)
    return name


def centre(editor):
    editor.do("app.canvas.ds.scale = 1; app.canvas.ds.offset = [0, 0]; app.canvas.setDirty(true, true);")


def switch_to(editor, name):
    editor.page.locator(".workflow-tab").get_by_text(name).click()
    wait_for_tab(editor, name)
    centre(editor)


def wait_for_tab(editor, name):
    editor.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename == name", arg=name)


def section(editor, name, part=None):
    found = editor.part(name).filter(visible=True)
    return found.locator(f"[data-part={part}]") if part else found


def expect_current(editor, kernel):
    for name in ("ran", "report"):
        expect(section(editor, name, "kernels")).to_contain_text(f"{kernel} on {BACKEND}")
        expect(section(editor, name, "earlier")).to_have_count(0)


def test_a_result_stays_with_its_workflow_and_inputs(editor, comfyui, look):
    nodes, places = workflow(mode="sla"), {"n2": [120, 160], "n20": [600, 160]}
    nodes[REPORT] = {"class_type": "AttentionPatchReport", "inputs": {"model": ["2", 0], "samples": [wan.SAMPLER, 0]}}
    other = show(editor, nodes, **places)
    own = show(editor, nodes, **places)
    editor.set(wan.SAMPLER, control_after_generate="randomize")
    editor.start()
    switch_to(editor, other)
    editor.wait()
    editor.page.wait_for_timeout(1000)
    expect(editor.part("summary").filter(visible=True)).to_have_text(["Not run yet."] * 2)

    switch_to(editor, own)
    expect_current(editor, "sla")
    expect(section(editor, "ran").locator("> :first-child")).to_have_text(SAVING)
    expect(section(editor, "ran")).to_contain_text(re.compile(r"An error of 0\.\d+ is .*This covers KSampler #8", re.S))
    editor.screenshot(f"panel-{'-'.join(look)}")

    for change in ("node(2).mode = 4;", "node(7).widgets[0].value = 128;", "node(2).widgets[0].value = 'int8';"):
        editor.change(change)
        expect(editor.part("earlier").filter(visible=True)).to_have_count(2)
        editor.command("Comfy.Undo")
        expect_current(editor, "sla")

    editor.set(wan.PATCH, dense_blocks="all of them", mode="int8")
    editor.queue()
    expect_current(editor, "int8")
    editor.set(wan.PATCH, dense_blocks="", mode="sla")
    expect_current(editor, "sla")

    # The front end stores its tabs a moment after a change.
    editor.page.wait_for_timeout(1500)
    editor.open()
    expect_current(editor, "sla")

    comfyui.fetch("/tests/card", {"name": "A new card", "sm": 89})
    editor.do("app.api.socket.close();")
    expect(section(editor, "badge")).to_contain_text("A new card")
    expect(section(editor, "forecast")).to_contain_text("sla runs on mma")
    expect(section(editor, "ran", "earlier")).to_contain_text("it ran on ")
    editor.screenshot(f"earlier-{'-'.join(look)}")
    comfyui.fetch("/tests/card", {})
    editor.do("app.api.socket.close();")
    expect_current(editor, "sla")

    editor.set(SPOIL, where="error")
    editor.queue("execution_error")
    expect(section(editor, "ran", "summary")).to_have_text("The run did not finish.")
    expect(section(editor, "report", "earlier")).to_be_visible()
    editor.page.keyboard.press("Escape")


def test_warnings_show_outside_a_subgraph_until_they_no_longer_apply(editor, look):
    nodes = workflow(mode="dense")
    nodes[wan.LOADER] = TRAINED_LOADER
    show(editor, nodes, n1=[120, 160], n2=[600, 160], n3=[1050, 160], n8=[1050, 300])
    editor.change("node(2).mode = 4;")
    editor.queue("execution_error")
    expect(section(editor, "loaded")).to_contain_text(f"{TRAINED} was trained with SLA, and its video would be wrong")
    editor.page.keyboard.press("Escape")
    editor.set(wan.LOADER, unet_name=wan.MODEL_FILE)
    expect(editor.part("loaded")).to_contain_text("Loading saves no time")
    editor.set(wan.LOADER, unet_name=BROKEN)
    editor.queue("execution_error")
    expect(section(editor, "loaded", "summary")).to_have_text(re.compile(f"^{BROKEN}: it is a web page"))
    editor.screenshot(f"error-{'-'.join(look)}")
    editor.page.keyboard.press("Escape")

    editor.set(wan.LOADER, unet_name=TRAINED)
    editor.set(wan.SAMPLER, control_after_generate="fixed")
    editor.change("node(2).mode = 0; node(2).title = '<b>Fast</b>';")
    editor.change("window.packed = app.graph.convertToSubgraph(new Set([node(2), node(3), node(8)])).node.id;")
    editor.queue()
    notices = editor.page.locator(".attention-patch-notices")
    expect(notices).to_contain_text(re.compile("<b>Fast</b> #2 in .*(Saved|Lost|No time).*mode dense runs it without"))
    editor.screenshot(f"subgraph-{'-'.join(look)}")

    editor.do("app.canvas.openSubgraph(node(window.packed).subgraph, node(window.packed));")
    expect(section(editor, "ran", "warnings")).to_contain_text("mode dense runs it without")
    expect(notices).to_have_text("")
    editor.do("app.canvas.setGraph(app.graph);")
    expect(notices).to_contain_text("mode dense runs it without")

    # The subgraph's node shows the sampler's seed, which counts unless it changes by itself.
    editor.set(editor.do("return window.packed;"), seed=5)
    expect(notices).to_have_text("")
    editor.change("node(window.packed).subgraph.getNodeById(8).widgets[1].value = 'increment';")
    editor.queue()
    expect(notices).to_contain_text("mode dense runs it without")
    editor.change("node(window.packed).subgraph.getNodeById(2).widgets[0].value = 'sla';")
    expect(notices).to_have_text("")


def test_a_recommendation_is_applied_in_one_click(editor, comfyui, look):
    nodes = workflow()
    sampler = nodes.pop(wan.SAMPLER)["inputs"] | {"steps": 1}
    nodes[COMPARE] = {"class_type": "AttentionPatchCompare", "inputs": sampler}
    nodes["9"]["inputs"]["samples"] = [COMPARE, 3]
    nodes["10"] = {"class_type": "PreviewImage", "inputs": {"images": [COMPARE, 0]}}
    # For a trained model the advice does not depend on the times.
    nodes[wan.LOADER] = TRAINED_LOADER
    show(editor, nodes, n21=[120, 130])
    editor.set(COMPARE, control_after_generate="fixed")
    editor.queue()
    expect(section(editor, "recommendation")).to_contain_text("Recommended: mode sla, sparsity 0.9.")
    expect(section(editor, "table").locator(".recommended")).to_contain_text("sla 0.9")
    editor.page.wait_for_function("() => document.querySelector('.attention-patch-status img')?.naturalWidth")

    section(editor, "offers").get_by_text("Add an Attention Patch").dblclick()
    expect(section(editor, "offers")).to_contain_text("has these settings")
    editor.screenshot(f"compare-{'-'.join(look)}")
    prompt = editor.prompt()
    (patch,) = (key for key, node in prompt.items() if node["class_type"] == "AttentionPatch")
    in_its_place = prompt[prompt["9"]["inputs"]["samples"][0]]
    assert in_its_place == {"class_type": "KSampler", "inputs": sampler | {"model": [patch, 0]}}
    assert prompt[patch]["inputs"].items() >= {"model": [SPOIL, 0], "mode": "sla", "sparsity": 0.9}.items()
    assert prompt.keys().isdisjoint({COMPARE, "10"})

    editor.set(patch, mode="dense", sparse_start=0.5, skipped="drop", sparse_end=0.7, dense_blocks="0", max_error=0.1)
    changed = editor.prompt()
    section(editor, "offers").get_by_text(f"Apply to Attention Patch (Sage, sparse) #{patch}").click()
    assert editor.prompt() == prompt
    editor.command("Comfy.Undo")
    expect(section(editor, "offers")).to_contain_text("Apply to")
    assert editor.prompt() == changed
    expect(section(editor, "table")).to_contain_text("sla 0.95")
    expect(section(editor, "comparison", "earlier")).to_have_count(0)
    section(editor, "offers").get_by_text("Apply to").click()
    editor.queue()
    assert status(comfyui, "nodes", patch)[0]["kernel"] == f"sla on {BACKEND}"

    # Beside a sampler that has no patch, it adds only the patch.
    sampler_id, _ = prompt["9"]["inputs"]["samples"]
    editor.change(
        "app.graph.remove(node(a[0])); node(22).connect(0, node(a[1]), 0); node(21).mode = 0;", patch, sampler_id
    )
    section(editor, "offers").get_by_text("Add an Attention Patch").click()
    again = editor.prompt()
    assert len(again) == len(prompt) and again[again[sampler_id]["inputs"]["model"][0]] == prompt[patch]


def test_each_instance_of_a_subgraph_has_its_own_result_and_its_own_button(editor, look):
    nodes = workflow(mode="sage2") | {"32": TRAINED_LOADER}
    nodes[COMPARE] = {"class_type": "AttentionPatchCompare", "inputs": nodes[wan.SAMPLER]["inputs"] | {"steps": 1}}
    nodes[COMPARE]["inputs"]["model"] = ["32", 0]
    nodes["30"] = {"class_type": "KSampler", "inputs": nodes[wan.SAMPLER]["inputs"] | {"seed": LOOKS.index(look)}}
    nodes["31"] = {"class_type": "SaveLatent", "inputs": {"samples": ["30", 0], "filename_prefix": "second"}}
    show(editor, nodes, n21=[120, 130])
    editor.change("""
        const first = app.graph.convertToSubgraph(new Set([node(2)])).node;
        const patch = first.subgraph.getNodeById(2);
        const slot = patch.inputs.find(input => input.name == "mode");
        first.subgraph.addInput("mode", slot.type).connect(slot, patch);
        const second = LiteGraph.createNode(first.type);
        second.pos = [-3000, -300];
        app.graph.add(second);
        node(1).connect(0, second, 0);
        second.connect(0, node(30), 0);
        window.instances = [first.id, second.id];
    """)
    first, second = editor.do("return window.instances;")
    editor.set(second, mode="int8")
    editor.queue()
    section(editor, "offers").get_by_text(re.compile(f"Apply to .* #{second}$")).click()
    prompt = editor.prompt()
    assert [prompt[f"{instance}:2"]["inputs"]["mode"] for instance in (first, second)] == ["sage2", "sla"]

    editor.do("app.canvas.openSubgraph(node(a[0]).subgraph, node(a[0]));", first)
    for instance, mode in ((first, "sage2"), (second, "int8")):
        own = section(editor, "ran").filter(has_text=f"In New Subgraph #{instance}")
        expect(own.locator("[data-part=kernels]")).to_contain_text(f"{mode} on {BACKEND}")
    editor.screenshot(f"instances-{'-'.join(look)}")
    editor.do("app.canvas.setGraph(app.graph);")


def test_the_help_pages_fit_the_side_panel(editor, look):
    show(editor, {})
    toggle = editor.page.get_by_role("button", name="Toggle properties panel").first
    toggle.click()
    for kind, words in (("", "What it shows"), ("Loader", "Broken"), ("Report", "history"), ("Compare", "Apply")):
        editor.do("app.canvas.selectNodes([node(a[0])]);", editor.add(f"AttentionPatch{kind}", 120, 160))
        editor.page.get_by_role("tab", name="Info").click()
        page = editor.page.locator(".node-help-content")
        expect(page).to_contain_text(words)
        assert page.evaluate("page => [page, ...page.querySelectorAll('*')].every(e => e.scrollWidth <= e.clientWidth)")
    editor.screenshot(f"help-{'-'.join(look)}")
    toggle.click()


def test_the_search_finds_the_patch(editor):
    show(editor, {})
    editor.command("Workspace.SearchBox.Toggle")
    dialog = editor.page.get_by_role("dialog")
    for word in ("sage", "sparse", "sla"):
        dialog.get_by_label("Add a node").fill(word)
        found = dialog.get_by_role("option")
        expect(found.filter(has_text="(Sage, sparse)")).to_have_count(1)
        assert word == "sla" or "(Sage, sparse)" in "".join(found.all_text_contents()[:3])
        dialog.get_by_label("Add a node").fill("ksampler")
        expect(dialog.get_by_role("option").first).to_contain_text("KSampler")
    editor.page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)
