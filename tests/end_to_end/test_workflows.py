"""The templates, against a running ComfyUI that has empty files of the models' real names."""

import json
from unittest.mock import ANY

import pytest
from host import NEWER_WORKFLOWS, WORKFLOWS, api_form, needs, ui_form
from template_files import differences, models_of, recipe

from attention_patch.cli.install import FOLDER_NAME
from attention_patch.cli.run.ui_form import to_prompt
from tools.checkout import ROOT
from tools.comfyui.templates import export
from tools.comfyui.templates.catalogue import TEMPLATES
from tools.comfyui.web_packages import official_templates

pytestmark = pytest.mark.xdist_group("workflows")
NOT_FOR_THE_OLDEST_HOST = (*NEWER_WORKFLOWS, "ltx23_image_to_video", "minimax_h3_image_to_video", "minimax_h3_sweep")
OFFICIAL = {
    "hunyuan_text_to_video": "hunyuan_video_text_to_video",
    "ltx23_image_to_video": "video_ltx2_3_i2v",
    "ltx2_text_to_video": "video_ltx2_t2v",
    "minimax_h3_image_to_video": "video_minimax_h3_i2v",
    "minimax_h3_sweep": "video_minimax_h3_t2v",
    "minimax_h3_text_to_video": "video_minimax_h3_t2v",
    "wan21_text_to_video": "text_to_video_wan",
    "wan22_image_to_video": "video_wan2_2_14B_i2v",
}
# The first makes no video, and ComfyUI has no template for the second's model.
WITHOUT_AN_OFFICIAL = {"wan21_compare", "wan21_sla_checkpoint"}
# A ComfyUI without kornia lacks this node. These are the inputs that LTX-2.3's official template uses.
SCALINGS = {
    "scale dimensions": {"width": ["INT", {}], "height": ["INT", {}], "crop": ["STRING", {}]},
    "scale longer dimension": {"longer_size": ["INT", {}]},
}
RESIZE_INPUTS = {
    "input": ["IMAGE", {}],
    "resize_type": [
        "COMFY_DYNAMICCOMBO_V3",
        {"options": [{"key": key, "inputs": {"required": inputs}} for key, inputs in SCALINGS.items()]},
    ],
    "scale_method": ["STRING", {}],
}


@pytest.fixture(scope="module")
def known(comfyui):
    return comfyui.ask("/object_info")


def test_they_are_in_the_template_browser(comfyui):
    listed = comfyui.ask("/workflow_templates")[FOLDER_NAME]
    assert sorted(listed) == sorted(template.name for template in TEMPLATES) == WORKFLOWS
    assert sorted(path.stem for path in (ROOT / "workflows" / "api").iterdir()) == WORKFLOWS


@pytest.mark.parametrize("name", WORKFLOWS)
def test_comfyui_accepts_it_once_its_models_are_where_it_says(comfyui, name):
    if name in NOT_FOR_THE_OLDEST_HOST:
        needs(comfyui, "0.30.0")
    for model in models_of(ui_form(name)):
        (folder := comfyui.base / "models" / model.directory).mkdir(exist_ok=True)
        (folder / model.name).touch()
    answer = comfyui.ask("/prompt", {"prompt": api_form(name)})
    assert answer["prompt_id"] and answer["node_errors"] == {}


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template.name)
def test_both_forms_are_what_the_generator_writes(comfyui, known, template):
    """So they have the nodes' present inputs and defaults."""
    needs(comfyui, "0.30.0")
    remedy = "run python -m tools.comfyui.templates"
    assert api_form(template.name) == json.loads(export.api_form(template, known)), remedy
    assert ui_form(template.name) == json.loads(export.ui_form(template, known)), remedy


def with_any_request(name):
    """Our template, with a wild card for what the user chooses: the prompt, the picture and the seed."""
    prompt = api_form(name)
    titles = {str(node["id"]): node.get("title") for node in ui_form(name)["nodes"]}
    for id, node in prompt.items():
        inputs = node["inputs"]
        chosen = {"Prompt": {"text", "prompt"}, "First frame": {"image"}}.get(titles[id], set())
        # A later stage keeps the official template's seed.
        chosen |= {seed for seed in ("seed", "noise_seed") if inputs.get(seed) == 1}
        inputs |= dict.fromkeys(chosen & inputs.keys(), ANY)
    return prompt


@pytest.mark.parametrize("name", sorted(set(WORKFLOWS) - WITHOUT_AN_OFFICIAL))
def test_it_makes_the_video_of_comfyuis_own_template_but_for_the_patch(comfyui, known, name):
    needs(comfyui, "0.30.0")
    saved = json.loads((official_templates() / f"{OFFICIAL[name]}.json").read_bytes())
    theirs = to_prompt(saved, {"ResizeImageMaskNode": {"input": {"required": RESIZE_INPUTS}}} | known)
    assert differences(recipe(with_any_request(name)), recipe(theirs)) == set()


@pytest.mark.parametrize("kind", ["", "Loader", "Report", "Compare", "Raylight", "Sweep"])
def test_every_node_has_tooltips_and_a_help_page(comfyui, known, kind):
    node = f"AttentionPatch{kind}"
    inputs = known[node]["input"]["required"] | known[node]["input"].get("optional", {})
    assert known[node]["description"] and all(spec[1]["tooltip"] for spec in inputs.values())
    assert len(list(filter(None, known[node]["output_tooltips"]))) == len(known[node]["output"])
    page = comfyui.fetch(f"/extensions/{FOLDER_NAME}/docs/{node}.md").decode()
    assert page.startswith(f"# {known[node]['display_name']}")
