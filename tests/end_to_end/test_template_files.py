"""What the templates' files hold, against ComfyUI's own templates and our release. No server is needed."""

import json
import re

import pytest
from host import WORKFLOWS, api_form, ui_form
from PIL import Image, ImageChops, ImageStat
from release_surface import RECORDED
from template_files import Model, Rectangle, models_of, overlapping

from tools.checkout import ROOT
from tools.comfyui.templates import thumbnail
from tools.comfyui.templates.catalogue import TEMPLATES
from tools.comfyui.web_packages import official_templates

pytestmark = pytest.mark.xdist_group("workflows")
every_workflow = pytest.mark.parametrize("name", WORKFLOWS)
FROM_MODEL_PAGES = {
    # The README of thu-ml/TurboDiffusion.
    Model(
        "TurboWan2.1-T2V-1.3B-480P.pth",
        "diffusion_models",
        "https://huggingface.co/TurboDiffusion/TurboWan2.1-T2V-1.3B-480P/resolve/main/TurboWan2.1-T2V-1.3B-480P.pth",
    )
}
TITLE_BAR = 30
SLA_PATCH_HEIGHT = 584
"""With Nodes 2.0."""


@pytest.fixture(scope="module")
def official_models():
    files = (json.loads(path.read_bytes()) for path in official_templates().glob("*.json"))
    return {model for file in files if "nodes" in file for model in models_of(file)}


def rectangle(node):
    (x, y), (width, height) = node["pos"], node["size"]
    return Rectangle(x, y - TITLE_BAR, width, TITLE_BAR + (0 if node["flags"].get("collapsed") else height))


@every_workflow
def test_every_file_that_it_loads_has_a_known_link_and_folder(name, official_models):
    workflow = ui_form(name)
    for node in workflow["nodes"]:
        loaded = [value for value in node["widgets_values"] if str(value).endswith((".safetensors", ".pth"))]
        assert [model["name"] for model in node["properties"].get("models", [])] == loaded
    assert models_of(workflow) and models_of(workflow) <= official_models | FROM_MODEL_PAGES


@every_workflow
def test_its_note_lists_each_download_under_its_folder(name):
    ((note,),) = [node["widgets_values"] for node in ui_form(name)["nodes"] if node["type"] == "MarkdownNote"]
    listed = set()
    for directory, links in re.findall(r"models/(\w+)\*\*:\n\n((?:- .*\n)+)", note):
        listed |= {Model(file, directory, url) for file, url in re.findall(r"\[(.+)\]\((.+)\)", links)}
    assert listed == models_of(ui_form(name))


@every_workflow
def test_every_node_is_in_a_titled_group_and_a_patch_has_room_for_sla(name):
    workflow = ui_form(name)
    groups = {group["title"]: Rectangle(*group["bounding"]) for group in workflow["groups"]}
    nodes = {node["id"]: rectangle(node) for node in workflow["nodes"]}
    assert all(any(group.holds(nodes[int(id)]) for group in groups.values()) for id in api_form(name))
    for patch in (node["id"] for node in workflow["nodes"] if node["type"] == "AttentionPatch"):
        nodes[patch] = nodes[patch]._replace(height=TITLE_BAR + SLA_PATCH_HEIGHT)
    assert overlapping(nodes) == overlapping(groups) == []


@every_workflow
def test_it_holds_nothing_of_a_machine(name):
    text = json.dumps([ui_form(name), api_form(name)])
    for model in models_of(ui_form(name)):
        text = text.replace(model.url, "")
    assert not re.search(r'"/|\\\\|://|NVIDIA|CPU|wgmma', text)


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template.name)
def test_its_thumbnail_is_the_one_that_we_draw(template):
    with Image.open(ROOT / "workflows" / f"{template.name}.jpg") as stored:
        difference = ImageChops.difference(stored, thumbnail.draw(template)).convert("L")
    # JPEG alone makes up to 1.5, and the most similar two thumbnails differ by 6.
    assert ImageStat.Stat(difference).mean[0] < 3


@pytest.mark.parametrize("released", sorted(RECORDED.glob("workflows/api/*.json")), ids=lambda path: path.stem)
def test_a_released_template_keeps_its_name_and_its_node_ids(released):
    kinds = {key: node["class_type"] for key, node in json.loads(released.read_bytes()).items()}
    assert kinds.items() <= {key: node["class_type"] for key, node in api_form(released.stem).items()}.items()
