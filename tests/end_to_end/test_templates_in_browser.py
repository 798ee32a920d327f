"""The templates in Chromium, opened from the template browser of a ComfyUI that has none of their models."""

import contextlib
import io

import pytest
from editor import QUIET_SETTINGS, editing, expect
from host import ON_SERVER, WORKFLOWS, api_form, needs, ui_form
from PIL import Image
from template_files import Rectangle, models_of, overlapping

from tools.comfyui.web_packages import NEWEST_FRONT_END

pytestmark = pytest.mark.on_change(
    "Chromium",
    files=["workflows/**/*.json", "web/*.js", "web/*.css", "tools/comfyui/pinned.py"],
    values=NEWEST_FRONT_END,
)
SMALLEST_WINDOW = {"width": 1440, "height": 790}
FULLEST = ["ltx23_image_to_video", "minimax_h3_image_to_video"]
# Each of these gives [id, [x, y, width, height]] for every node.
ON_THE_CANVAS = "app.canvas.draw(true, true); return app.graph.nodes.map(n => [n.id, [...n.getBounding()]]);"
IN_THE_PAGE = """return app.graph.nodes.map(n => {
    const box = document.querySelector(`.lg-node[data-node-id="${n.id}"]`).getBoundingClientRect();
    return [n.id, [box.x, box.y, box.width, box.height]];
});"""
NOTE = ".comfy-markdown .tiptap, .comfy-markdown-content"
# A canvas turns a colour in any notation into bytes.
TEXT_COLOURS = """note => [...note.querySelectorAll("*")].map(part => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d");
    pen.fillStyle = getComputedStyle(part).color;
    pen.fillRect(0, 0, 1, 1);
    return [...pen.getImageData(0, 0, 1, 1).data.slice(0, 3)];
})"""
LEAST_CONTRAST = 4.5
"""What the Web Content Accessibility Guidelines ask of text."""


@contextlib.contextmanager
def new_user(browser, comfyui):
    needs(comfyui, "0.30.0")
    with editing(browser, comfyui) as editor:
        editor.page.set_viewport_size(SMALLEST_WINDOW)
        yield editor.open()


@pytest.fixture(scope="module")
def pinned(browser, front_end):
    with new_user(browser, front_end("pinned", QUIET_SETTINGS)) as editor:
        yield editor


@pytest.fixture(scope="module")
def newest(browser, front_end):
    """With Nodes 2.0."""
    with new_user(browser, front_end("newest", QUIET_SETTINGS | {"Comfy.VueNodes.Enabled": True})) as editor:
        yield editor


def choose(editor, name):
    """Clicks on the template's card, once that shows its thumbnail."""
    editor.do("app.extensionManager.command.execute('Comfy.BrowseTemplates');")
    card = editor.page.get_by_test_id(f"template-workflow-{name}")
    card.scroll_into_view_if_needed()
    expect(card.locator("img").first).to_have_js_property("naturalWidth", 400)
    card.click()


def wait_until_open(editor, name):
    expect(editor.page.get_by_test_id(f"template-workflow-{name}")).to_have_count(0)
    editor.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename == name", arg=name)


def assert_readable(editor, measure):
    assert not editor.do("return app.canvas.low_quality;"), "the canvas draws no text at this zoom"
    assert overlapping({id: Rectangle(*box) for id, box in editor.do(measure)}) == []


def contrast(*colours):
    def luminance(colour):
        red, green, blue = (((value / 255 + 0.055) / 1.055) ** 2.4 for value in colour)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


@ON_SERVER["pinned"]
@pytest.mark.parametrize("name", WORKFLOWS)
def test_it_opens_readable_and_equals_its_api_form(pinned, name):
    choose(pinned, name)
    wait_until_open(pinned, name)
    pinned.screenshot(f"template-{name}")
    assert_readable(pinned, ON_THE_CANVAS)
    assert pinned.prompt() == api_form(name)


@ON_SERVER["pinned"]
@pytest.mark.parametrize("name", ["ltx23_image_to_video", "wan21_sla_checkpoint"])
def test_each_missing_model_has_a_download_button(pinned, name):
    pinned.do("await app.loadGraphData(a[0]);", ui_form(name))
    pinned.page.get_by_test_id("error-overlay-see-errors").click()
    models = models_of(ui_form(name))
    for model in models:
        expect(pinned.page.get_by_role("button", name=f"Download {model.name}")).to_be_visible()
    expect(pinned.page.get_by_test_id("missing-model-download")).to_have_count(len(models))
    pinned.screenshot(f"template-{name}-downloads")


@ON_SERVER["newest"]
@pytest.mark.parametrize("name", FULLEST)
def test_the_newest_front_end_offers_its_models_and_opens_it_readable(newest, name):
    choose(newest, name)
    for model in models_of(ui_form(name)):
        expect(newest.page.get_by_role("button", name=f"Download {model.name}")).to_be_visible()
    newest.page.get_by_role("button", name="Just open").click()
    wait_until_open(newest, name)
    newest.screenshot(f"template-{name}-nodes-2")
    assert_readable(newest, IN_THE_PAGE)
    assert newest.prompt() == api_form(name)


@pytest.mark.parametrize("which", [pytest.param(name, marks=ON_SERVER[name]) for name in ("pinned", "newest")])
def test_the_note_is_readable_in_both_themes(request, which):
    editor = request.getfixturevalue(which)
    editor.do("await app.loadGraphData(a[0]); app.canvas.ds.fitToBounds([0, 0, 400, 600]);", ui_form("wan21_compare"))
    note = editor.page.locator(NOTE)
    for theme in ("light", "dark"):
        editor.do("await app.extensionManager.setting.set('Comfy.ColorPalette', a[0]);", theme)
        editor.screenshot(f"template-note-{which}-{theme}")
        picture = Image.open(io.BytesIO(note.screenshot())).convert("RGB")
        _, paper = max(picture.getcolors(picture.width * picture.height))
        assert min(contrast(ink, paper) for ink in note.evaluate(TEXT_COLOURS)) >= LEAST_CONTRAST, theme
