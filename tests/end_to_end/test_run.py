"""`attention-patch run` against a real ComfyUI."""

import io
import json
import sys
import uuid
from pathlib import Path

import pytest
from host import BACKEND, insert, needs
from PIL import Image
from safetensors.torch import load_file

from attention_patch.cli.main import main
from attention_patch.cli.run import source
from attention_patch.cli.run.client import Client
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("run")
VIDEO = wan.Video(128, 128, 17, steps=2)


@pytest.fixture
def run(comfyui, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *flags):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "my flow.json").write_bytes(content)
        code = main(["run", "my flow.json", "--server", comfyui.url, *flags])
        return code, *capsys.readouterr()

    return run


def patched():
    return wan.workflow(VIDEO, mode="auto")


def test_it_shows_progress_saves_the_outputs_and_prints_the_report(run, tmp_path):
    nodes = patched()
    code, out, err = run(nodes, "--mode", "SLA", "--sparsity", "0.5")
    assert code == 0 and "KSampler [" + "#" * 30 + "] 2/2" in err
    assert f"sla on {BACKEND} x 2" in out and "sparsity 0.494, measured error 0." in out
    (saved,) = (tmp_path / "output").iterdir()
    assert saved.name in out and load_file(saved)["latent_tensor"].shape == (1, 16, 5, 16, 16)
    code, out, _ = run(nodes, "--mode", "sla", "--sparsity", "0.5")
    assert code == 0 and "cache" in out and len(list((tmp_path / "output").iterdir())) == 2


def test_forecast_is_set_and_its_line_is_printed(run):
    code, out, _ = run(patched(), "--mode", "dense", "--forecast", "0.5")
    assert code == 0 and "No step was forecast: the first 3 steps and the last are always real." in out


def test_set_by_id_title_and_class_with_json(run, tmp_path):
    nodes = patched()
    nodes[wan.LATENT]["_meta"] = {"title": "Size v1.0"}
    nodes[wan.PATCH]["_meta"] = {"title": "Attention Patch (Sage, sparse)"}
    nodes["r"] = {"class_type": "AttentionPatchReport", "inputs": {"model": ["timer", 0], "samples": [wan.SAMPLER, 0]}}
    changes = ["8.steps=3", "Size v1.0.width=64", "AttentionPatch.mode=int8", "2.dense_blocks=0"]
    changes += ["Attention Patch.strict=True", "save.filename_prefix=a=b/1"]
    code, out, _ = run({"prompt": nodes}, "--json", "--output", "deep/er", *(f"--set={change}" for change in changes))
    result = json.loads(out)
    assert code == 0 and [(row["kernel"], row["calls"]) for row in result["reports"]["r"]["kernels"]] == [
        (f"int8 on {BACKEND}", 6)
    ]
    assert result["reports"]["r"]["settings"]["strict"] is True
    assert load_file(tmp_path / result["files"][0])["latent_tensor"].shape[-1] == 8


def test_a_comparison_with_its_chart(run):
    nodes = wan.workflow(wan.Video(128, 128, 5, steps=1))
    nodes[wan.SAMPLER]["class_type"] = "AttentionPatchCompare"
    del nodes["save"], nodes["times"]
    code, out, _ = run(nodes)
    assert code == 0 and ".png" in out and "speed-up" in out and "Recommended: " in out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_windows_saves_them(run, encoding):
    nodes = patched()
    nodes["save"]["inputs"]["filename_prefix"] = "vidéo"
    code, out, _ = run(json.dumps(nodes, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    assert code == 0 and "vidéo" in out


def test_without_aiohttp_it_only_lacks_the_bar(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    code, out, err = run(patched())
    assert code == 0 and "Saved" in out and "needs aiohttp" in err


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def run_for_json(run, content, *flags):
    code, out, err = run(content, "--json", *flags)
    assert code == 0, err
    return json.loads(out)


def colour_of(file):
    with Image.open(file) as image:
        return image.convert("RGB").getpixel((0, 0))


def test_mode_adds_a_patch_and_count_changes_the_samples(run):
    nodes = wan.workflow(VIDEO)
    nodes["r"] = node("AttentionPatchReport", model=["timer", 0], samples=[wan.SAMPLER, 0])
    runs = run_for_json(run, nodes, "--mode", "sage2", "--count", "2")["runs"]
    for result in runs:
        assert {row["kernel"] for row in result["reports"]["r"]["kernels"]} == {f"sage2 on {BACKEND}"}
    first, second = (load_file(result["files"][0])["latent_tensor"] for result in runs)
    assert not first.equal(second)

    seeds = [f"--set={place}={seed}" for place, seed in runs[0]["seeds"].items()]
    again = run_for_json(run, wan.workflow(VIDEO), "--mode", "sage2", *seeds)
    assert load_file(again["files"][0])["latent_tensor"].equal(first) and list(again["reports"]) == ["9"]


def with_a_subgraph():
    """As the UI saves it: Save Image, after a subgraph that inverts a red picture."""

    def saved(node_id, kind, *values, link=None, name="image"):
        inputs = [{"name": name, "type": "IMAGE", "link": link}] if link else []
        outputs = [{"name": "IMAGE", "type": "IMAGE"}]
        return {"id": node_id, "type": kind, "inputs": inputs, "outputs": outputs, "widgets_values": list(values)}

    def link(link_id, origin, target):
        return {"id": link_id, "origin_id": origin, "origin_slot": 0, "target_id": target, "target_slot": 0}

    subgraph = {
        "id": str(uuid.uuid4()),
        "name": "Cyan",
        "nodes": [saved(3, "EmptyImage", 16, 16, 1, 0xFF0000), saved(4, "ImageInvert", link=2)],
        "links": [link(2, 3, 4), link(3, 4, -20)],
        "outputs": [{"name": "IMAGE", "type": "IMAGE", "linkIds": [3]}],
    }
    return {
        "nodes": [saved(1, subgraph["id"]), saved(2, "SaveImage", "cyan", link=1, name="images")],
        "links": [[1, 1, 0, 2, 0, "IMAGE"]],
        "definitions": {"subgraphs": [subgraph]},
        "version": 0.4,
    }


def test_a_saved_workflow_runs_and_its_output_carries_the_changes(run, comfyui, monkeypatch):
    saved = with_a_subgraph()
    (cyan,) = run_for_json(run, saved)["files"]
    (yellow,) = run_for_json(run, Path(cyan).read_bytes(), "--set", "1:3.color=255", "--set", "1:3.height=8")["files"]
    assert (colour_of(cyan), colour_of(yellow)) == ((0, 255, 255), (255, 255, 0))
    saved["definitions"]["subgraphs"][0]["nodes"][0]["widgets_values"] = [16, 8, 1, 255]
    assert source.read(Path(yellow)).saved == saved

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(yellow).read_bytes())))
    assert main(["run", "-", "--server", comfyui.url, "--output", "piped"]) == 0
    assert [colour_of(file) for file in Path("piped").iterdir()] == [(255, 255, 0)]


def saving(class_type, **inputs):
    """Two frames with their sound."""
    return {
        "frames": node("EmptyImage", width=32, height=32, batch_size=2, color=0x0000FF),
        "sound": node("EmptyAudio", duration=0.25, sample_rate=48000, channels=2),
        "clip": node("CreateVideo", images=["frames", 0], fps=8, audio=["sound", 0]),
        "save": node(class_type, filename_prefix=f"動画 {uuid.uuid4().hex}", **inputs),
    }


SAVERS = {
    "SaveVideo": {"video": ["clip", 0], "format": "auto", "codec": "auto"},
    "SaveWEBM": {"images": ["frames", 0], "codec": "vp9", "fps": 8, "crf": 32},
    "SaveAnimatedWEBP": {"images": ["frames", 0], "fps": 8, "lossless": True, "quality": 80, "method": "default"},
    "SaveAnimatedPNG": {"images": ["frames", 0], "fps": 8, "compress_level": 1},
    "SaveAudio": {"audio": ["sound", 0]},
    "SaveAudioMP3": {"audio": ["sound", 0], "quality": "V0"},
    "SaveAudioOpus": {"audio": ["sound", 0], "quality": "64k"},
}


@pytest.mark.parametrize("saver", SAVERS)
def test_each_kind_of_output_runs_again(run, comfyui, saver):
    needs(comfyui, "0.30.0")
    nodes = saving(saver, **SAVERS[saver])
    (file,) = run_for_json(run, nodes)["files"]
    assert source.read(Path(file)).prompt == nodes
    (again,) = run_for_json(run, Path(file).read_bytes(), "--set", "save.filename_prefix=again")["files"]
    assert Path(again).name.startswith("again") and Path(again).suffix == Path(file).suffix


def test_an_image_a_sound_and_a_clip_are_uploaded(run, comfyui):
    needs(comfyui, "0.30.0")
    (clip,) = run_for_json(run, saving("SaveVideo", **SAVERS["SaveVideo"]))["files"]
    (sound,) = run_for_json(run, saving("SaveAudio", **SAVERS["SaveAudio"]))["files"]
    theirs = (comfyui.base / "input" / "example.png").read_bytes()
    Image.new("RGB", (8, 8), (1, 2, 3)).save("example.png")
    nodes = {
        "image": node("LoadImage", image="example.png"),
        "sound": node("LoadAudio", audio=sound),
        "clip": node("LoadVideo", file="none.mp4"),
        "1": node("SaveImage", images=["image", 0], filename_prefix="image"),
        "2": node("SaveAudio", audio=["sound", 0], filename_prefix="sound"),
        "3": node("SaveVideo", video=["clip", 0], filename_prefix="clip", format="auto", codec="auto"),
    }
    result = run_for_json(run, nodes, "--set", f"clip.file={clip}")
    files = {Path(file).suffix: file for file in result["files"]}
    assert files.keys() == {".png", ".flac", ".mp4"} and colour_of(files[".png"]) == (1, 2, 3)
    assert len(result["uploads"]) == 3 and (comfyui.base / "input" / "example.png").read_bytes() == theirs
    for here, there in result["uploads"].items():
        assert (comfyui.base / "input" / there).read_bytes() == Path(here).read_bytes()


def test_timeout_stops_the_run_on_the_server(run, comfyui):
    code, out, _ = run(insert(patched(), wan.SHIFT, "Spoil", where="interrupt"), "--timeout", "1", "--json")
    result = json.loads(out)
    assert code == 1 and "timed out" in result["error"]
    assert "execution_interrupted" in dict(comfyui.wait(result["prompt_id"], 60)["status"]["messages"])


def with_second_output(**inputs):
    return patched() | {"bad": {"class_type": "SaveLatent", "inputs": {"filename_prefix": "x", **inputs}}}


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ({"1": {"class_type": "Unheard", "inputs": {}}}, [], "Unheard"),
        (with_second_output(), [], "node bad (SaveLatent): Required input is missing: samples"),
        (patched(), ["--mode", "sage3"], "sage3"),
        (patched(), ["--mode", "sla", "--sparsity", "80"], "sparsity"),
        (patched(), ["--set", "8.step=3"], "has no input 'step'"),
        (patched(), ["--set", "8.steps=many"], "many"),
        (patched(), ["--set", "8.steps=2.5"], "not a whole number"),
        (patched(), ["--set", "2.strict=off"], "neither true nor false"),
        (insert(patched(), wan.SHIFT, "Spoil", where="error"), [], "(KSampler) failed: spoiled"),
    ],
)
def test_what_goes_wrong_is_named(run, content, flags, words):
    code, out, err = run(content, *flags, "--json")
    assert code == 1 and words in err and words in json.loads(out)["error"]


def test_ctrl_c_stops_the_run_on_the_server(run, comfyui, monkeypatch):
    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    comfyui.run(patched())
    with monkeypatch.context() as patch:
        patch.setattr(Client, "wait", press_ctrl_c)
        assert run(wan.workflow(wan.Video(128, 128, 17, steps=10_000), mode="auto"))[0] == 130
    comfyui.run(patched())
    assert "10000/10000" not in comfyui.log.read_text(errors="replace")
