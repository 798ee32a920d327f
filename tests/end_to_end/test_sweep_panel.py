"""Attention Sweep's panel in a small window, on both front ends, with and without Nodes 2.0."""

import re
import uuid

import pytest
from editor import QUIET_SETTINGS, editing, expect
from host import ON_SERVER, insert
from test_panels import LOOKS, ON_CHANGE, section, show, switch_to

from tools.comfyui import wan
from tools.shapes import render

SWEEP, IMAGES, SAVE, SOUND = "20", "21", "22", "23"
CLIP = render.Clip(frames=3, pixels=32, prompt="ripples", steps=8)
LINES = "mode=int8 forecast=0\nmode=sage2\nmode=sla sparsity=0.6 forecast=1"
PICTURES = "canvases => canvases.map(canvas => canvas.toDataURL())"


@pytest.fixture(
    scope="module",
    params=[pytest.param(x, marks=[ON_SERVER[x[0]], *[ON_CHANGE] * (x != LOOKS[1])], id="-".join(x)) for x in LOOKS],
)
def look(request):
    return request.param


@pytest.fixture(scope="module")
def editor(browser, front_end, look):
    name, nodes, theme = look
    comfyui = front_end(
        name, QUIET_SETTINGS | {"Comfy.VueNodes.Enabled": nodes == "nodes-2", "Comfy.ColorPalette": theme}
    )
    render.install_demo_model(comfyui.base)
    with editing(browser, comfyui) as editor:
        editor.page.set_viewport_size({"width": 1280, "height": 790})
        editor.page.context.grant_permissions(["clipboard-read"])
        yield editor.open()


def workflow(lines, **patch):
    """With numbers for ids, as the editor makes them, and a seed that no cache has seen."""
    nodes = render.workflow(CLIP, **patch)
    del nodes["timer"], nodes["times"], nodes["save"]
    nodes["9"] = nodes.pop("unscaled")
    nodes[wan.SAMPLER]["inputs"] |= {"model": [wan.SHIFT, 0], "seed": uuid.uuid4().int % 10**9}
    nodes[IMAGES] = {"class_type": "LatentAsImages", "inputs": {"samples": ["9", 0]}}
    nodes[SWEEP] = {"class_type": "AttentionPatchSweep", "inputs": {"images": [IMAGES, 0], "settings": lines}}
    return nodes


def show_sweep(editor, nodes):
    name = show(editor, nodes, n20=[300, 150])
    shrink(editor)
    return name


def shrink(editor):
    editor.do("app.canvas.ds.scale = 0.8; app.canvas.ds.offset = [0, 0]; app.canvas.setDirty(true, true);")


def row(editor, number):
    return section(editor, "table").locator("tr").nth(number + 1)


def patches(editor):
    return [node["inputs"] for node in editor.prompt().values() if node["class_type"] == "AttentionPatch"]


def test_watching_and_applying(editor, look):
    nodes = insert(workflow(LINES, mode="dense"), wan.SHIFT, "FailsIn", "30", raises="sage2", spoils="")
    nodes[SAVE] = {"class_type": "PreviewImage", "inputs": {"images": [IMAGES, 0]}}
    nodes[SOUND] = {"class_type": "ImagesAsAudio", "inputs": {"images": [IMAGES, 0]}}
    nodes[SWEEP]["inputs"]["audio"] = [SOUND, 0]
    other, own = show_sweep(editor, nodes), show_sweep(editor, nodes)
    editor.change("app.graph.convertToSubgraph(new Set([node(2), node(3)]));")
    expect(section(editor, "summary")).to_have_text("A run renders your workflow 4 times for this node.")
    editor.start()
    switch_to(editor, other)
    editor.wait()
    expect(section(editor, "table")).to_have_count(0)
    switch_to(editor, own)
    shrink(editor)
    expect(section(editor, "table").locator(".recommended")).to_have_count(1)
    expect(row(editor, 2)).to_contain_text("Failed: <b>no room</b>")
    expect(section(editor, "chart").locator(".point")).to_have_count(2)

    player = section(editor, "player")
    position, canvases = player.locator("output"), player.locator("canvas")
    player.get_by_label("Right").select_option("3")
    player.get_by_text("Worst frame").click()
    history = editor.do("return (await app.api.fetchApi('/history?max_items=1')).json();")
    (facts,) = next(iter(history.values()))["outputs"][SWEEP]["attention_sweep"]
    expect(position).to_have_text(f"{facts['rows'][3]['worst_frame'] + 1} / 3")
    editor.screenshot(f"sweep-{'-'.join(look)}")
    assert len(set(canvases.evaluate_all(PICTURES))) == 2
    player.get_by_label("Left").select_option("3")
    player.get_by_text("Play").click()
    seen = set()
    while len(seen) < 3:
        left, right = canvases.evaluate_all(PICTURES)
        seen |= {left} if left == right else set()
        editor.page.wait_for_timeout(15)
    player.get_by_text("Pause").click()

    section(editor, "sweep").get_by_text("Copy results").click()
    assert editor.do("return navigator.clipboard.readText();") == facts["table"]

    before = editor.prompt()
    row(editor, 3).get_by_text("Apply").dblclick()
    expect(row(editor, 3).get_by_role("button")).to_have_text("Applied")
    (patch,) = patches(editor)
    assert patch.items() >= {"mode": "sla", "sparsity": 0.6, "forecast": 1}.items() and SWEEP not in editor.prompt()
    editor.screenshot(f"applied-{'-'.join(look)}")
    editor.command("Comfy.Undo")
    assert editor.prompt() == before
    row(editor, 0).get_by_text("Apply").click()
    assert patches(editor) == []
    row(editor, 1).get_by_text("Apply").click()
    assert patches(editor)[0]["mode"] == "int8"


def test_the_default_mode_a_reload_and_a_cancel(editor):
    editor.do("await app.extensionManager.setting.set('AttentionPatch.DefaultMode', 'int8');")
    try:
        nodes = insert(workflow("forecast=0.5\n" * 12), wan.SHIFT, "PacedModel", "30", seconds=0.2, first=0.2)
        show_sweep(editor, nodes)
        editor.start()
        expect(section(editor, "summary")).to_contain_text(re.compile(r"Render [23] of 13: forecast=0.5"))
        editor.open()
        shrink(editor)
        expect(row(editor, 1)).to_contain_text("int8 on")
        section(editor, "sweep").get_by_text("Cancel").click()
        expect(section(editor, "summary")).to_contain_text(re.compile(r"The sweep stopped after \d+ of 13 renders"))

        row(editor, 1).get_by_text("Apply").dblclick()
        (patch,) = patches(editor)
        assert patch.items() >= {"model": ["30", 0], "mode": "int8", "forecast": 0.5}.items()
        prompt = editor.prompt()
        assert [x["inputs"] for x in prompt.values() if x["class_type"] == "PreviewImage"] == [{"images": [IMAGES, 0]}]
        row(editor, 0).get_by_text("Apply").click()
        assert patches(editor)[0].items() >= {"mode": "dense", "forecast": 0}.items()
    finally:
        editor.do("await app.extensionManager.setting.set('AttentionPatch.DefaultMode', 'off');")
