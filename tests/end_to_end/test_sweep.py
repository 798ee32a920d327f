"""Attention Sweep in a real ComfyUI, on the second small model. Each row is checked against a run of its own."""

import io
import json
import uuid
from dataclasses import replace

import numpy as np
import pytest
import torch
from host import BACKEND, insert, interrupt, needs, store, store_settings, weights_with_branches
from PIL import Image
from test_templates_run import only, tiny_ltx

from attention_patch.cli.main import main
from attention_patch.cli.run.workflow import RunError
from attention_patch.runtime.report.summary import SAME_SPEED
from tools.comfyui import wan
from tools.shapes import render, scenes

pytestmark = pytest.mark.xdist_group("sweep")
CLIP = render.Clip(frames=3, pixels=32, prompt="ripples", seed=5, steps=10)
QUICK = replace(CLIP, frames=1, steps=3)
LONG = replace(CLIP, pixels=64, frames=2)
"""Long enough for sla to skip something."""


@pytest.fixture(autouse=True)
def newer_host(comfyui):
    needs(comfyui, "0.30.0")


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def with_sweep(nodes, settings, images=("images", 0)):
    """The sweep is the only output."""
    nodes = {key: x for key, x in nodes.items() if key not in ("save", "times")}
    nodes.setdefault("images", node("LatentAsImages", samples=["unscaled", 0]))
    return nodes | {"sweep": node("AttentionPatchSweep", images=list(images), settings=settings)}


def sweep(comfyui, nodes):
    (facts,) = comfyui.run(nodes)["sweep"]["attention_sweep"]
    return facts


def frames_of(comfyui, nodes):
    latent = wan.saved_latent(comfyui, comfyui.run(nodes))
    return scenes.to_pictures(latent)[0].double()


def decibels(mean_square):
    return float(-10 * mean_square.log10())


def assert_as_run_alone(comfyui, facts, make):
    """`make` gives the workflow for a patch's inputs, or without a patch."""
    reference = frames_of(comfyui, make())
    for row in facts["rows"][1:]:
        errors = (frames_of(comfyui, make(**row["settings"])) - reference).square().mean((1, 2, 3))
        assert row["psnr"] == pytest.approx(decibels(errors.mean()), abs=0.02)
        assert row["worst_psnr"] == pytest.approx(decibels(errors.max()), abs=0.02)
        assert row["worst_frame"] == errors.argmax()
    return reference


def saved_pictures(comfyui, output):
    paths = (comfyui.base / "output" / file["subfolder"] / file["filename"] for file in output["images"])
    return torch.stack([torch.from_numpy(np.array(Image.open(path))) for path in paths]).movedim(3, 1) / 255


def test_each_row_is_that_of_a_run_of_its_own(comfyui):
    def make(**patch):
        return render.workflow(CLIP, **(patch and {"strict": True} | patch))

    lines = "mode=sage2\n\n# Then sparse.\n mode = SLA, sparsity: 0,6  forecast=0.5\r\ndense forecast=1"
    nodes = with_sweep(make(mode="int8"), lines)
    nodes["both"] = node("SaveImage", images=["sweep", 0], filename_prefix="both")
    outputs = comfyui.run(nodes)
    (facts,) = outputs["sweep"]["attention_sweep"]
    settings = [{"mode": "sage2"}, {"mode": "sla", "sparsity": 0.6, "forecast": 0.5}, {"mode": "dense", "forecast": 1}]
    assert [row["settings"] for row in facts["rows"]] == [None, *settings]
    assert facts["format_version"] == 1 and facts["renders"] == 4 and facts["patches"] == [wan.PATCH]
    assert facts["rows"][1]["kernels"] == [f"sage2 on {BACKEND}"] and facts["rows"][3]["forecast_steps"] > 2
    reference = assert_as_run_alone(comfyui, facts, make)

    good = [row for row in facts["rows"][1:] if row["psnr"] >= 35]
    best = min(good, key=lambda row: row["seconds"])
    # On a card, so small a model gains nothing. The output then shows the closest candidate.
    if BACKEND != "reference" and best["speed_up"] * SAME_SPEED < 1:
        assert facts["recommended"]["settings"] is None
        best = max(good, key=lambda row: row["psnr"])
    else:
        assert facts["recommended"]["settings"] == best["settings"]
    both = torch.cat([reference, frames_of(comfyui, make(**best["settings"]))], 3)
    assert (saved_pictures(comfyui, outputs["both"]) - both).abs().max() < 1.6 / 255
    shown = comfyui.fetch(f"/view?type=temp&subfolder={facts['video']['subfolder']}&filename=0-2.jpg")
    assert np.abs(np.array(Image.open(io.BytesIO(shown))) / 255 - reference[2].movedim(0, 2).numpy()).mean() < 0.01
    assert {path.suffix for path in (comfyui.base / "temp" / facts["video"]["subfolder"]).iterdir()} == {".jpg"}


def test_two_experts_with_custom_samplers(comfyui):
    def make(**patch):
        nodes = render.workflow(replace(CLIP, frames=2), **(patch and patch | {"strict": True}))
        if patch:
            nodes["late"] = node("AttentionPatch", **nodes[wan.PATCH]["inputs"])
        nodes["late shift"] = node("ModelSamplingSD3", model=["late" if patch else wan.LOADER, 0], shift=8)
        nodes["sigmas"] = node("BasicScheduler", model=[wan.SHIFT, 0], scheduler="simple", steps=5, denoise=1)
        nodes["split"] = node("SplitSigmas", sigmas=["sigmas", 0], step=2)
        nodes |= {"euler": node("KSamplerSelect", sampler_name="euler_ancestral")}
        nodes |= {"noise 0": node("RandomNoise", noise_seed=3), "noise 1": node("DisableNoise")}
        for stage, (model, latent) in enumerate([("timer", wan.LATENT), ("late shift", "stage 0")]):
            nodes[f"guider {stage}"] = node("BasicGuider", model=[model, 0], conditioning=[wan.POSITIVE, 0])
            links = {"noise": f"noise {stage}", "guider": f"guider {stage}", "sampler": "euler", "latent_image": latent}
            inputs = {name: [key, 0] for name, key in links.items()} | {"sigmas": ["split", stage]}
            nodes[wan.SAMPLER if stage else "stage 0"] = node("SamplerCustomAdvanced", **inputs)
        return nodes

    facts = sweep(comfyui, with_sweep(make(mode="dense"), "mode=int8"))
    assert sorted(facts["patches"]) == [wan.PATCH, "late"] and [x["steps"] for x in facts["stages"]] == [2, 3]
    assert_as_run_alone(comfyui, facts, make)


def test_nothing_else_runs_again_and_nothing_is_saved_twice(comfyui):
    name, nodes = uuid.uuid4().hex, with_sweep(render.workflow(QUICK, mode="dense"), "auto\nint8", ("shown", 0))
    nodes["after patch"] = node("Tap", value=[wan.PATCH, 0], name=f"{name} model")
    nodes[wan.SHIFT]["inputs"]["model"] = ["after patch", 0]
    nodes["prompt"] = node("Tap", value=[wan.POSITIVE, 0], name=f"{name} prompt")
    nodes[wan.SAMPLER]["inputs"]["positive"] = ["prompt", 0]
    nodes["report"] = node("AttentionPatchReport", model=["timer", 0], samples=[wan.SAMPLER, 0])
    nodes["unscaled"]["inputs"]["samples"] = ["report", 0]
    nodes["decoded"] = node("Tap", value=["images", 0], name=f"{name} images")
    nodes["shown"] = node("SaveImage", images=["decoded", 0], filename_prefix=name)
    outputs = comfyui.run(nodes)
    assert outputs.keys() == {"sweep", "report", "shown"} and len(list(comfyui.base.glob(f"output/{name}*"))) == 1
    counts = {key.split()[1]: count for key, count in comfyui.ask("/tests/passed").items() if name in key}
    assert counts == {"model": 1, "prompt": 1, "images": 1 + 3}
    assert outputs["report"]["attention_report"][0]["settings"]["mode"] == "dense"
    # Unchanged, it is answered from the cache.
    assert sweep(comfyui, nodes) == outputs["sweep"]["attention_sweep"][0]


def test_seconds_leave_out_loading_and_compiling(comfyui):
    nodes = insert(
        render.workflow(replace(CLIP, frames=1), mode="dense"), wan.SHIFT, "PacedModel", seconds=0.01, first=2
    )
    reference, row = sweep(comfyui, with_sweep(nodes, "forecast=1"))["rows"]
    assert reference["seconds"] >= 0.1 and row["seconds"] >= 0.01 * (CLIP.steps - row["forecast_steps"])
    assert row["speed_up"] == pytest.approx(reference["seconds"] / row["seconds"], abs=0.01)
    (entry,) = comfyui.ask("/history?max_items=1").values()
    times = [details["timestamp"] / 1000 for _, details in entry["status"]["messages"]]
    assert reference["seconds"] + row["seconds"] <= times[-1] - times[0] - 2 * 2


def test_a_failure_costs_its_row_and_is_not_shared(comfyui):
    nodes = insert(render.workflow(QUICK, mode="dense"), wan.SHIFT, "FailsIn", raises="sage2", spoils="int8")
    facts = sweep(comfyui, with_sweep(nodes, "sage2\nint8\ndense"))
    kinds = [row["error"] and row["error"]["kind"] for row in facts["rows"]]
    assert kinds == [None, "OutOfMemoryError", "FloatingPointError", None] and facts["recommended"]["row"] in (0, 3)
    assert "no room" in facts["rows"][1]["error"]["message"] and facts["rows"][1]["psnr"] is None
    assert facts["rows"][3]["psnr"] > 45
    wanted = (facts["card"]["name"], "ComfyUI 0.", "WAN21, latent 1 x 16 x 1 x 16 x 16, 3 steps", "failed: OutOfMemory")
    assert all(text in facts["table"] for text in wanted) and "safetensors" not in facts["table"]

    nodes["FailsIn"]["inputs"]["raises"] = "none"
    with pytest.raises(RunError, match="no room"):
        sweep(comfyui, with_sweep(nodes, "dense"))


@pytest.mark.parametrize(
    ("clip", "modes", "forecasts"),
    [
        (replace(QUICK, pixels=16), ["auto"], [0]),
        (replace(CLIP, frames=1, pixels=16), ["auto"] * 5, [0, 0.35, 0.5, 0.65, 0.8]),
        (replace(CLIP, frames=1, pixels=16, sampler="euler_ancestral"), ["auto"] * 2, [0, 0.35]),
        pytest.param(
            replace(LONG, steps=2),
            ["auto"] + ["sla"] * 4,
            [0] * 5,
            marks=pytest.mark.skipif(BACKEND != "reference", reason="too small"),
        ),
    ],
    ids=["neither", "forecast", "fresh noise", "sla"],
)
def test_its_own_choice_suits_the_run(comfyui, clip, modes, forecasts):
    start = comfyui.log.stat().st_size
    _, *rows = sweep(comfyui, with_sweep(render.workflow(clip, mode="dense", forecast=1), " \n"))["rows"]
    assert [(row["settings"]["mode"], row["settings"]["forecast"]) for row in rows] == list(
        zip(modes, forecasts, strict=True)
    )
    assert all(f"sla on {BACKEND}" in row["kernels"] for row in rows if row["settings"]["mode"] == "sla")
    assert b"Render 1 of at most 7: no patch" in comfyui.log.read_bytes()[start:]


def test_a_model_that_was_trained_with_sla_keeps_it(comfyui):
    store(comfyui, "swept.safetensors", weights_with_branches(wan.Size(dim=128, ffn=8, layers=1)))
    nodes = wan.workflow(wan.Video(128, 128, 5, steps=8), mode="sla", sparsity=0.9, forecast=1)
    nodes[wan.LOADER] = node("AttentionPatchLoader", unet_name="swept.safetensors", weight_dtype="default")
    nodes["unscaled"] = node("WithoutVAEScaling", samples=[wan.SAMPLER, 0])
    rows = sweep(comfyui, with_sweep(nodes, ""))["rows"]
    assert rows[0]["settings"] == {"forecast": 0} and all(row["settings"].keys() == {"forecast"} for row in rows)
    assert len(rows) > 1


def test_the_default_mode(comfyui):
    nodes = with_sweep(render.workflow(QUICK), "strict=true")
    with pytest.raises(RunError, match="found no Attention Patch on the way to its images"):
        sweep(comfyui, nodes)
    store_settings(comfyui.base, json.dumps({"AttentionPatch.DefaultMode": "int8"}))
    try:
        facts = sweep(comfyui, nodes)
    finally:
        store_settings(comfyui.base, "{}")
    assert [row["kernels"] for row in facts["rows"]] == [[], [f"int8 on {BACKEND}"]]
    assert (facts["patches"], facts["default_mode_inputs"]) == ([], [[wan.SAMPLER, "model"]])


def test_sound_has_its_own_figure(comfyui):
    nodes = with_sweep(render.workflow(CLIP, mode="dense"), "forecast=1")
    nodes["sound"] = node("ImagesAsAudio", images=["images", 0])
    nodes["sweep"]["inputs"]["audio"] = ["sound", 0]
    facts = sweep(comfyui, nodes)

    def spectrum(**patch):
        wave = frames_of(comfyui, render.workflow(CLIP, **patch)).movedim(1, 3).reshape(2, -1).numpy() - 0.5
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(wave, ((0, 0), (512, 512))), 1024, 1)[:, ::256]
        return np.abs(np.fft.rfft(windows * np.hanning(1025)[:-1]))

    exact, own = spectrum(), spectrum(mode="dense", forecast=1)
    expected = 10 * np.log10(np.square(exact).sum() / np.square(own - exact).sum())
    assert facts["rows"][1]["audio_snr"] == pytest.approx(expected, abs=0.05) and "sound" in facts["table"]


def test_no_renders_frames_stay_in_memory(comfyui):
    nodes = with_sweep(render.workflow(QUICK, mode="dense"), "auto\nint8", ("inverted", 0))
    nodes["large"] = node("Enlarged", images=["images", 0], frames=2, height=77, width=50)
    nodes["inverted"] = node("ImageInvert", image=["large", 0])
    sweep(comfyui, nodes)
    assert comfyui.ask("/tests/frames_held/77") == [[2, 77, 100, 3]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("auto\n\nmode=fast", r"line 3 \('mode=fast'\): mode must be one of .*sage2\+\+"),
        ("mode=sla sparse=0.5", "line 1 .* no input 'sparse'. The inputs are mode, sparsity,"),
        ("forecast=nan", "forecast must be a number from 0 to 1; got 'nan'"),
        ("sla sparsity=80", "sparsity must be a number from 0 to 1"),
        ("sla 0.8", "cannot read 'sla 0.8'. The modes are"),
        ("mode=sla mode=auto", "mode is given twice"),
        ("regroup=maybe", "regroup must be true or false"),
        ("auto\n" * 13, "13 candidates, and may have at most 12"),
        ("a" * 10**6, "at most 10,000"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_refused_before_anything_is_rendered(comfyui, settings, message):
    name, nodes = uuid.uuid4().hex, with_sweep(render.workflow(QUICK, mode="dense"), settings)
    nodes["tap"] = node("Tap", value=["images", 0], name=name)
    nodes["shown"] = node("PreviewImage", images=["tap", 0])
    with pytest.raises(RunError, match=message):
        comfyui.run(nodes)
    assert name not in comfyui.ask("/tests/passed")


def test_a_hook_after_the_patch_is_refused(comfyui):
    nodes = insert(render.workflow(QUICK, mode="dense"), wan.SHIFT, "OtherAttention", manner="replace")
    with pytest.raises(RunError, match="Another node chooses this model's attention after"):
        sweep(comfyui, with_sweep(nodes, "auto"))


def test_cancelling_keeps_the_finished_rows(comfyui):
    nodes = insert(render.workflow(QUICK, mode="dense"), wan.SHIFT, "PacedModel", seconds=0.1, first=0.1)
    assert interrupt(comfyui, with_sweep(nodes, "dense\n" * 12), "Render 2 of 13")
    (entry,) = comfyui.ask("/history?max_items=1").values()
    (facts,) = entry["outputs"]["sweep"]["attention_sweep"]
    assert 1 <= len(facts["rows"]) < 13 and facts["recommended"] is None and not any(x["error"] for x in facts["rows"])


def test_the_command_finds_the_video_and_the_sound_after_a_refining_stage(comfyui, tmp_path, capsys):
    nodes = tiny_ltx(comfyui, "ltx2_text_to_video", clip="3", audio_vae="7", upscaler="23")
    nodes[only(nodes, "EmptyLTXVLatentVideo")]["inputs"] |= {"width": 128, "height": 96}
    nodes[only(nodes, "LTXVScheduler")]["inputs"]["steps"] = 2
    nodes[only(nodes, "AttentionPatch")]["inputs"]["mode"] = "dense"
    (path := tmp_path / "workflow.json").write_text(json.dumps(nodes))
    options = ["--sweep", "--json", "--set", "AttentionPatchSweep.settings=int8"]
    assert main(["run", str(path), "--server", comfyui.url, "--output", str(tmp_path), *options]) == 0
    printed = json.loads(capsys.readouterr().out)
    (facts,), (_,) = printed["sweeps"].values(), printed["files"]
    assert [stage["steps"] for stage in facts["stages"]] == [2, 3] and facts["video"]["width"] == 256
    _, row = facts["rows"]
    assert row["kernels"] == [f"int8 on {BACKEND}"] and 20 < row["psnr"] < 100 and 20 < row["audio_snr"] <= 100


def test_the_command_sweeps_a_workflow_that_has_neither_node(comfyui, tmp_path, capsys):
    nodes = with_sweep(render.workflow(replace(QUICK, pixels=16)), "")
    nodes["sweep"] = node("SaveImage", images=["images", 0], filename_prefix=uuid.uuid4().hex)
    (path := tmp_path / "workflow.json").write_text(json.dumps(nodes))
    command = ["run", str(path), "--server", comfyui.url, "--output", str(tmp_path), "--sweep"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert "worst frame" in printed and "mode=auto forecast=0" in printed and len(list(tmp_path.glob("*.png"))) == 1

    path.write_text(json.dumps(render.workflow(QUICK)))
    assert main(command) == 1 and "no output node here gets decoded images" in capsys.readouterr().err
