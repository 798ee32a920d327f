"""The nodes in Chromium, in ComfyUI's real front end."""

import copy
import json
import re

import pytest
from editor import QUIET_SETTINGS, editing, expect
from host import BACKEND, ON_SERVER, insert, status
from release_surface import recorded

from attention_patch.kernels.call.spec import MODES
from attention_patch.runtime.settings import Settings
from tools.comfyui import wan

pytestmark = ON_SERVER["pinned"]
SPARSE_WIDGETS = ["sparsity", "sparse_start", "sparse_end", "dense_blocks", "skipped", "regroup"]
ADDED_WIDGETS = ["max_error", "references", "forecast"]


@pytest.fixture(scope="module")
def comfyui(front_end):
    return front_end("pinned", QUIET_SETTINGS)


@pytest.fixture(scope="module")
def page(browser, comfyui):
    """One for all the tests, each of which loads workflows of its own."""
    with editing(browser, comfyui) as editor:
        yield editor.open()


@pytest.fixture
def editor(page, comfyui):
    yield page
    show_card(page, comfyui, {})


def show_card(editor, comfyui, facts):
    comfyui.fetch("/tests/card", facts)
    with editor.page.expect_response(re.compile("/attention_patch/status$")):
        editor.do("app.api.socket.close();")


def test_add_wire_set_queue_read_save_and_reload(editor, comfyui):
    editor.load(wan.workflow(wan.Video(256, 256, 17, steps=5)))
    places = {wan.LOADER: [90, 160], wan.SHIFT: [860, 160], wan.SAMPLER: [1170, 160]}
    editor.do("Object.entries(a[0]).forEach(([id, place]) => node(id).pos = place);", places)
    patch, report = editor.add("AttentionPatch", 420, 160), editor.add("AttentionPatchReport", 900, 470)
    for source, target, slot in (
        (wan.LOADER, patch, 0),
        (patch, wan.SHIFT, 0),
        (patch, report, 0),
        (wan.SAMPLER, report, 1),
    ):
        editor.wire(source, target, slot)
    expect(editor.part("badge")).to_have_text(comfyui.ask("/attention_patch/status")["card"]["label"])
    assert editor.visible_widgets(patch) == ["mode", "strict", "forecast", "status"]

    editor.choose_mode(patch, "sla")
    expect(editor.part("forecast")).to_contain_text(f"sla runs on {BACKEND}")
    assert editor.visible_widgets(patch) == ["mode", *SPARSE_WIDGETS, "strict", *ADDED_WIDGETS, "status"]
    editor.drag(editor.on_widget(patch, "sparsity", 0.8), editor.on_widget(patch, "sparsity", 0.55))
    sparsity = editor.prompt()[str(patch)]["inputs"]["sparsity"]
    assert 0.51 < sparsity < 0.59
    editor.do("node(a[0]).widgets.find(w => w.name == 'sparse_start').value = 0.2;", patch)
    editor.queue()
    for part in ("ran", "report"):
        expect(editor.part(part)).to_contain_text(
            re.compile(rf"sla on {BACKEND} x .*sparsity 0\.\d+, measured error 0")
        )
        expect(editor.part(part)).to_contain_text("outside sparse_start to sparse_end")
    editor.screenshot("after-a-run")

    editor.choose_mode(patch, "int8")
    prompt, saved = editor.prompt(), editor.do("return app.graph.serialize();")
    stored = {node["type"]: node.get("widgets_values") or [] for node in saved["nodes"]}
    added = [Settings.max_error, Settings.references, 0]
    assert stored["AttentionPatch"] == ["int8", sparsity, 0.2, 1, "", "auto", True, False, *added]
    assert (
        stored["AttentionPatchReport"] == []
        and f"on {BACKEND}" not in json.dumps(saved)
        and "family" not in json.dumps(saved)
    )

    comfyui.fetch("/tests/card", {"name": "Another machine's card", "sm": 86})
    editor.open().do("await app.loadGraphData(a[0]);", saved)
    expect(editor.part("badge")).to_contain_text("Another machine's card")
    assert editor.prompt() == prompt and editor.visible_widgets(patch) == ["mode", "strict", "forecast", "status"]


@pytest.mark.parametrize(
    ("name", "sm", "family", "forecast"),
    [
        ("NVIDIA GeForce RTX 3090", 86, "Ampere", "sage2++ runs on mma (FP16 with an fp16 accumulator)"),
        ("NVIDIA GeForce RTX 4090", 89, "Ada", "sage2++ runs on mma"),
        ("NVIDIA H100 80GB HBM3", 90, "Hopper", "sage2++ runs on wgmma"),
        ("NVIDIA GeForce RTX 5090", 120, "Blackwell", "sage2++ runs on mma"),
        ("NVIDIA GeForce GTX 1080", 61, "none", "sage2++ runs as ComfyUI's attention"),
        ('<img src=x onerror="window.ran=1"><b>GPU</b>', 100, "Blackwell", "<b>GPU</b> has no sage2++ kernel"),
    ],
)
def test_the_badge_on_each_card(editor, comfyui, name, sm, family, forecast):
    show_card(editor, comfyui, {"name": name, "sm": sm})
    editor.load({})
    editor.choose_mode(editor.add("AttentionPatch", 420, 160), "sage2++")
    expect(editor.part("badge")).to_have_text(f"{name} (family: {family})")
    expect(editor.part("forecast")).to_contain_text(forecast)
    assert editor.page.locator(".attention-patch-status :is(img, b)").count() == 0 and not editor.do(
        "return window.ran;"
    )
    editor.screenshot(f"badge-{family}{'-markup' * ('<' in name)}")


def test_a_warning_is_shown(editor):
    nodes = wan.workflow(wan.Video(256, 256, 17, steps=1), mode="sage2")
    editor.load(insert(nodes, "timer", "OtherAttention", manner="replace"))
    editor.do("node(2).pos = [120, 160];")
    editor.queue()
    expect(editor.part("warnings")).to_contain_text("a later node replaced this patch")
    expect(editor.part("summary")).to_contain_text("no attention call reached the patch. Read the warning.")


def test_a_patch_says_that_a_sweep_ran_in_its_place(editor):
    nodes = wan.workflow(wan.Video(64, 64, 1, steps=1), mode="sage2")
    del nodes["save"], nodes["times"]
    nodes["20"] = {"class_type": "LatentAsImages", "inputs": {"samples": [wan.SAMPLER, 0]}}
    nodes["21"] = {"class_type": "AttentionPatchSweep", "inputs": {"images": ["20", 0], "settings": "mode=int8"}}
    editor.load(nodes)
    editor.do("node(2).pos = [120, 160];")
    editor.queue()
    expect(editor.part("ran")).to_contain_text("Attention Sweep ran its own settings in this patch's place")


def test_stored_workflows_keep_their_settings(editor):
    name = "wan22_image_to_video"
    saved, api = recorded(f"workflows/{name}"), recorded(f"workflows/api/{name}")
    wanted = copy.deepcopy(api)
    for patch in ("2", "5"):
        wanted[patch]["inputs"] |= {"max_error": 0, "references": "exact", "forecast": 0}
    editor.do("await app.loadGraphData(a[0]);", saved)
    assert editor.prompt() == wanted
    editor.do("await app.loadGraphData(app.graph.serialize());")
    assert editor.prompt() == wanted

    # Without sparse_start, a patch is no export, and gets the node's defaults.
    del api["2"]["inputs"]["sparse_start"]
    wanted["2"]["inputs"] |= {"sparse_start": 0, "references": "sparse"}
    editor.load(api)
    assert all(editor.prompt()[patch] == wanted[patch] for patch in ("2", "5"))

    saved, api = recorded("format_2/every_widget"), recorded("format_2/api/every_widget")
    editor.do("await app.loadGraphData(a[0]);", saved)
    opened = editor.prompt()
    editor.load(api)
    for prompt in (opened, editor.prompt()):
        assert all(prompt[key]["inputs"].items() >= node["inputs"].items() for key, node in api.items())


def test_the_default_mode_is_chosen_in_the_settings(editor, comfyui):
    nodes = wan.workflow(wan.Video(256, 256, 9, steps=1), mode="dense")
    nodes["20"] = {"class_type": "AttentionPatchReport", "inputs": {"model": ["timer", 0], "samples": [wan.SAMPLER, 0]}}
    editor.load(nodes)
    editor.do("node(2).mode = 4; node(2).pos = [120, 160]; node(20).pos = [600, 160];")
    notices = editor.page.locator(".attention-patch-notices")
    editor.do("await app.extensionManager.command.execute('Comfy.ShowSettingsDialog');")
    dialog = editor.page.get_by_role("dialog")
    dialog.get_by_text("Attention Patch", exact=True).click()
    dialog.get_by_role("combobox").filter(has_text="off").click()
    expect(editor.page.get_by_role("option")).to_have_text(["off", *MODES])
    editor.screenshot("default-mode")
    try:
        with editor.page.expect_response(re.compile("/settings")):
            editor.page.get_by_role("option", name="int8").click()
        dialog.get_by_role("button", name="Close").click()
        expect(notices).to_contain_text(re.compile("default mode, int8.*runs in this mode"))
        expect(editor.part("ran")).to_contain_text("the default mode, int8, runs in its place")
        editor.queue()
        assert [row["kernel"] for row in status(comfyui, "nodes", "default")] == [f"int8 on {BACKEND}"]
        expect(notices).to_contain_text(status(comfyui, "reports", "default")["report"]["summary"])
        expect(editor.part("report")).to_contain_text("It ran in the default mode, int8")
        expect(editor.part("earlier")).to_have_count(0)
        editor.screenshot("default-mode-ran")
        editor.do("await app.extensionManager.setting.set('AttentionPatch.DefaultMode', 'sage2');")
        expect(editor.part("earlier")).to_have_text("Earlier result: the default mode has changed since.")

        newest = max((comfyui.base / "output").glob("wan_*.latent"))
        editor.page.locator("#comfy-file-input").set_input_files(newest)
        expect(notices).to_contain_text(f"Sampler #8 ran in the default mode int8: int8 on {BACKEND}.")
        editor.load(insert(wan.workflow(wan.Video(256, 256, 9, steps=1)), wan.SHIFT, "Spoil", where="model"))
        editor.queue()
        expect(notices).to_contain_text(re.compile("default mode.*The result is not finite"))
        notices.get_by_text("Dismiss").click()
        expect(notices).to_have_text("")

        fixed = {"default": {"mode": "sla", "source": "ATTENTION_PATCH_DEFAULT", "error": None}}
        answer = comfyui.ask("/attention_patch/status") | fixed
        with editor.page.route("**/attention_patch/status", lambda route: route.fulfill(json=answer)):
            editor.do(
                "dispatchEvent(new Event('focus')); app.extensionManager.command.execute('Comfy.ShowSettingsDialog');"
            )
            dialog.get_by_text("Attention Patch", exact=True).click()
            expect(dialog.get_by_role("combobox").filter(has_text="sla")).to_be_disabled()
            expect(dialog).to_contain_text("set by ATTENTION_PATCH_DEFAULT")
        dialog.get_by_role("button", name="Close").click()
    finally:
        editor.do("await app.extensionManager.setting.set('AttentionPatch.DefaultMode', 'off');")
