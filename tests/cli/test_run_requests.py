"""What `attention-patch run` sends for the workflows, files and flags that it is given."""

import base64
import json
from pathlib import Path

import pytest
from mock_comfyui import NODES, declaration, node, sampling, saving

from attention_patch.cli.run.ui_form import to_prompt

PROMPT = sampling()


@pytest.mark.parametrize(
    "request_",
    [
        {"prompt": PROMPT, "client_id": "someone else's"},
        {"input": {"workflow": PROMPT}},
        {"input": {"prompt": '"A fox"', "workflow_json": json.dumps(PROMPT)}},
        {"workflow": {"nodes": []}, "output": PROMPT},
        json.dumps(PROMPT),
    ],
    ids=["body", "envelope", "as a string", "both forms", "encoded twice"],
)
def test_the_workflow_inside_a_request(run, server, request_):
    assert run(request_)[0] == 0 and server.prompts == [PROMPT]


def test_a_body_keeps_its_options_but_not_its_ids(run, server):
    options = {"extra_data": {"extra_pnginfo": {"note": "mine"}, "x": 1}, "partial_execution_targets": ["2"]}
    assert run({"prompt": PROMPT, "client_id": "old", "prompt_id": "old", **options})[0] == 0
    (body,) = server.posted["prompt"]
    assert {key: body[key] for key in options} == options and "old" not in body.values()


def test_an_address_from_the_browser(run, server):
    assert run(PROMPT, "--server", f"{server.url}/#0b5a")[0] == 0 and server.prompts == [PROMPT]


def test_model_names_are_spelled_as_the_server_lists_them(run, server):
    nodes = {
        "1": node("UNETLoader", unet_name="wan\\high.safetensors"),
        "2": node("UNETLoader", unet_name="x"),
        "3": node("Power Lora Loader (rgthree)", lora_1={"on": True, "lora": "wan\\style.safetensors"}),
        "4": node("CLIPTextEncode", text="wan\\high.safetensors \\(film\\)"),
    }
    assert run(nodes, "--set", "2.unet_name=ltx/dev.safetensors")[0] == 0
    assert [posted["inputs"] for posted in server.prompts[0].values()] == [
        {"unet_name": "wan/high.safetensors"},
        {"unet_name": "ltx\\dev.safetensors"},
        {"lora_1": {"on": True, "lora": "wan/style.safetensors"}},
        nodes["4"]["inputs"],
    ]


def write(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(name.encode())


def test_local_files_are_uploaded_once(run, server, tmp_path):
    for name in ("flows/in/fox.png", "flows/clip.mp4", "here.png", "elsewhere/猫 1.png"):
        write(name)
    nodes = {
        "beside": node("LoadImage", image="in\\fox.png"),
        "again": node("LoadImage", image=str(tmp_path / "flows" / "in" / "fox.png")),
        "clip": node("VHS_LoadVideo", video="clip.mp4"),
        "here": node("LoadImage", image="here.png"),
        "set": node("LoadImage", image="example.png"),
        "there": node("LoadImage", image="example.png"),
        "text": node("CLIPTextEncode", text="clip.mp4"),
    }
    code, _, err = run(saving(nodes), "--set", "set.image=elsewhere/猫 1.png", name="flows/flow.json")
    assert code == 0 and err.count(": uploaded ") == 4
    assert server.uploads == {
        "fox.png": b"flows/in/fox.png",
        "clip.mp4": b"flows/clip.mp4",
        "here.png": b"here.png",
        "猫 1.png": "elsewhere/猫 1.png".encode(),
    }
    stored = [f"stored {name}" for name in ("fox.png", "fox.png", "clip.mp4", "here.png", "猫 1.png")]
    values = [value for node_id in nodes for value in server.prompts[0][node_id]["inputs"].values()]
    assert values == [*stored, "example.png", "clip.mp4"]


def test_a_workflow_uploads_nothing_from_other_folders(run, server, tmp_path_factory):
    (private := tmp_path_factory.mktemp("private") / "me.png").touch()
    Path("link.png").symlink_to(private)
    write(".hidden/a.png")
    write("notes.txt")
    names = [str(private), f"../{private.parent.name}/me.png", "link.png", ".hidden/a.png", "notes.txt"]
    _, _, err = run(saving({str(at): node("LoadImage", image=name) for at, name in enumerate(names)}))
    assert server.prompts and not server.uploads
    assert "--set 0.image=PATH" in err and "--set 1.image=PATH" in err


def test_the_images_inside_a_request_are_uploaded(run, server):
    write("a.png")
    image = {"name": "a.png", "image": "data:image/png;base64," + base64.b64encode(b"pixels").decode()}
    workflow = saving({"1": node("LoadImage", image="a.png")}) | {"unused": node("LoadImage", image="b.png")}
    assert run({"input": {"workflow": workflow, "images": [image, image | {"name": "b.png"}]}})[0] == 0
    assert server.uploads == {"a.png": b"pixels"} and server.prompts[0]["1"] == node("LoadImage", image="stored a.png")


@pytest.mark.parametrize(("targets", "uploaded"), [(None, {"a.png", "b.png"}), (["save"], {"a.png"})])
def test_only_what_the_run_needs_is_uploaded(run, server, targets, uploaded):
    loaders = {name: node("LoadImage", image=f"{name}.png") for name in "abc"}
    for name in loaders:
        write(f"{name}.png")
    nodes = loaders | {"save": node("Save", images=["a", 0]), "other": node("Save", images=["b", 0])}
    assert run({"prompt": nodes, "partial_execution_targets": targets})[0] == 0
    assert server.uploads.keys() == uploaded


def test_a_dry_run_prints_the_prompt_and_leaves_no_trace(run, server):
    write("in/a.png")
    request = {"prompt": saving(sampling(a=node("LoadImage", image="in/a.png"))), "comfy_org_api_key": "s3cret"}
    code, out, err = run(request, "--dry-run", "--mode", "sla")
    facts = json.loads(run(request, "--dry-run", "--mode", "sla", "--json")[1])
    assert code == 0 and "would upload" in err and "s3cret" not in out + err + str(facts)
    assert not server.prompts and not server.uploads and not Path("output").exists()
    assert facts == {"format_version": 1, "prompt": json.loads(out), "uploads": {str(Path.cwd() / "in/a.png"): "a.png"}}
    run(request, "--mode", "sla")
    assert server.prompts == [json.loads(out.replace("a.png", "stored a.png"))]


def test_an_upload_that_is_too_large(run, server):
    write("a.png")
    server.faults["upload"] = [502, 413]
    code, _, err = run(saving({"1": node("LoadImage", image="a.png")}))
    assert code == 1 and "a.png" in err and "--max-upload-size" in err and not server.prompts


def test_mode_adds_a_patch_for_each_model_that_samples(run, server):
    nodes = sampling(
        lora=node("LoraLoader", model=["1", 0]),
        guider=node("CFGGuider", model=["lora", 0]),
        sigmas=node("BasicScheduler", model=["lora", 0]),
    )
    nodes["7:3"] = node("KSampler", model=["1", 0])
    assert run(nodes, "--mode", "sla", "--set", "9.sparsity=0.5")[0] == 0
    (posted,) = server.prompts
    sources = {key: value["inputs"]["model"][0] for key, value in posted.items() if key != "1"}
    assert sources == {"2": "8", "7:3": "8", "8": "1", "lora": "1", "guider": "9", "9": "lora", "sigmas": "lora"}
    assert posted["8"]["inputs"] == {"model": ["1", 0], "mode": "sla", "sparsity": 0.8}
    assert posted["9"]["inputs"] == {"model": ["lora", 0], "mode": "sla", "sparsity": 0.5}


@pytest.mark.parametrize(("kind", "source"), [("ExpandsIntoAnything", "3"), ("AddNoise", "1"), ("ShowModel", "1")])
def test_mode_patches_what_the_default_mode_does(run, server, kind, source):
    assert run(sampling(other=node(kind, model=["1", 0])), "--mode", "sla")[0] == 0
    assert server.prompts[0]["other"]["inputs"]["model"] == [source, 0]


def test_mode_keeps_the_wiring_of_a_workflow_with_a_patch(run, server):
    nodes = sampling(patch=node("AttentionPatch", model=["1", 0], mode="auto"), x=node("KSampler", model=["patch", 0]))
    code, _, err = run(nodes, "--mode", "int8")
    nodes["patch"]["inputs"]["mode"] = "int8"
    assert code == 0 and server.prompts == [nodes] and "does not reach node 2 (KSampler)" in err


@pytest.mark.parametrize(
    ("saved", "change", "posted"),
    [
        ({}, "sparse_start=0.3", (0.3, "sparse", 0.5)),
        ({"sparse_start": 0.2}, "sparse_start=0.3", (0.3, "exact", 0)),
        ({"sparse_start": 0.2}, "references=sparse", (0.2, "sparse", 0)),
    ],
)
def test_set_keeps_the_meaning_of_the_inputs_that_a_patch_lacks(run, server, monkeypatch, saved, change, posted):
    defaults = {"sparse_start": 0, "references": "sparse", "max_error": 0.5}
    inputs = {name: ["*", {"default": value}] for name, value in defaults.items()}
    monkeypatch.setitem(NODES, "AttentionPatch", declaration("MODEL", model=["MODEL"], **inputs))
    assert run(sampling(patch=node("AttentionPatch", model=["1", 0], **saved)), "--set", f"patch.{change}")[0] == 0
    assert tuple(server.prompts[0]["patch"]["inputs"][name] for name in defaults) == posted


def test_count_gives_fresh_seeds_and_keeps_equal_ones_equal(run, server):
    nodes = sampling(
        expert=node("KSampler", seed=5),
        number=node("PrimitiveInt", value=7),
        linked=node("KSampler", seed=["number", 0]),
    )
    _, out, _ = run(nodes, "--count", "3", "--json")
    run(nodes, "--count", "1")
    seeds = [prompt["2"]["inputs"]["seed"] for prompt in server.prompts]
    assert len({5, *seeds}) == 5
    assert [prompt["expert"]["inputs"]["seed"] for prompt in server.prompts] == seeds
    assert len({7, *(prompt["number"]["inputs"]["value"] for prompt in server.prompts)}) == 5
    assert all(prompt["linked"] == nodes["linked"] for prompt in server.prompts)
    result = json.loads(out)
    assert [each["seeds"]["2.seed"] for each in result["runs"]] == seeds[:3] and len(set(result["files"])) == 3


def saved_from_the_ui(*nodes):
    return {"nodes": [{"id": at, "type": kind, "widgets_values": values} for at, (kind, *values) in enumerate(nodes)]}


def test_each_run_of_a_batch_works_out_its_texts_and_stores_them(run, server, monkeypatch):
    monkeypatch.setitem(NODES, "Noise", declaration("NOISE", seed=["INT", {}]))
    colours = "{" + "|".join(map(str, range(1000))) + "}"
    saved = saved_from_the_ui(*[("CLIPTextEncode", colours)] * 2, ("Noise", 5, "randomize"), ("Save", "%Noise.seed%"))
    assert run(saved, "--count", "6", "--set", "1.text={as|typed}")[0] == 0
    assert len({prompt["0"]["inputs"]["text"] for prompt in server.prompts}) > 2
    for body in server.posted["prompt"]:
        _, typed, noise, save = (entry["inputs"] for entry in body["prompt"].values())
        assert (typed["text"], save["filename_prefix"]) == ("{as|typed}", str(noise["seed"]))
        stored = body["extra_data"]["extra_pnginfo"]["workflow"]
        assert to_prompt(stored, NODES) == body["prompt"] and stored["nodes"][2]["widgets_values"][1] == "randomize"


@pytest.mark.parametrize(("kind", "is_stored"), [("Save", True), ("workflow>Group", False)])
def test_an_output_of_the_editor_never_passes_on_a_stale_workflow(run, server, kind, is_stored):
    both = {"prompt": {"0": node("Save", filename_prefix="a", preview="")}, "workflow": saved_from_the_ui((kind, "a"))}
    run(both)
    _, _, err = run(both, "--set", "0.filename_prefix=b")
    unchanged, changed = (body["extra_data"]["extra_pnginfo"] for body in server.posted["prompt"])
    assert unchanged == {"workflow": both["workflow"]} and ("API form only" in err) != is_stored
    assert changed == ({"workflow": saved_from_the_ui((kind, "b"))} if is_stored else {})


@pytest.mark.parametrize(
    ("declared", "before", "text", "wanted"),
    [
        ([["auto", 256, 512]], "auto", "512", 512),
        ([["auto", 256, 512]], 256, "auto", "auto"),
        (["COMBO", {"options": ["1", "2"]}], ["1", 0], "2", "2"),
        ([[0.5, 1.0]], "0.5", "1.0", 1.0),
        (["INT"], "5", "007", 7),
        (["FLOAT"], 1, ".5", 0.5),
        (["BOOLEAN"], "true", "False", False),
        (["STRING"], ["1", 0], "512", "512"),
    ],
)
def test_set_gives_the_type_that_the_server_declares(run, server, monkeypatch, declared, before, text, wanted):
    monkeypatch.setitem(NODES, "Any", declaration(value=declared))
    assert run({"1": node("Any", value=before)}, "--set", f"1.value={text}")[0] == 0
    assert repr(server.prompts[0]["1"]["inputs"]["value"]) == repr(wanted)


def test_count_starts_from_a_seed_that_was_set_and_wraps(run, server):
    assert run(PROMPT, "--count", "3", "--set", f"2.seed={2**64 - 2}")[0] == 0
    assert [prompt["2"]["inputs"]["seed"] for prompt in server.prompts] == [2**64 - 2, 2**64 - 1, 0]


def test_count_leaves_a_number_that_is_also_the_steps(run, server):
    nodes = {"n": node("PrimitiveInt", value=4), "2": node("KSampler", seed=["n", 0], steps=["n", 0])}
    assert run(nodes, "--count", "2")[0] == 0
    assert [prompt["n"] for prompt in server.prompts] == [nodes["n"]] * 2
    assert len({prompt["2"]["inputs"]["seed"] for prompt in server.prompts}) == 2


@pytest.mark.parametrize("summary", [{}, {"summary": "Attention ran 3 times as fast."}])
def test_a_report_opens_with_its_summary(run, server, summary):
    report = {"card": {"name": "H100"}, "lines": ["sla x 4"], "warnings": [], "not_finite": None}
    server.shown = {"attention_report": [report | summary]}
    assert run(PROMPT)[1].splitlines()[1:] == [*summary.values(), "Node 9, on H100:", "  sla x 4"]


def test_a_sweep_takes_the_saved_frames_and_not_a_copy_that_made_the_sound(run, server, monkeypatch):
    for name, kind in {"Images": "IMAGE", "Foley": "AUDIO", "AttentionPatchSweep": "IMAGE"}.items():
        monkeypatch.setitem(NODES, name, declaration(kind))
    nodes = sampling(
        frames=node("Images", samples=["2", 0]),
        small=node("Images", images=["frames", 0]),
        sound=node("Foley", images=["small", 0]),
        save=node("Save", images=["frames", 0], audio=["sound", 0]),
    )
    assert run(nodes, "--sweep")[0] == 0
    *_, sweep = server.prompts[0].values()
    assert sweep["inputs"] == {"images": ["frames", 0], "audio": ["sound", 0], "settings": ""}
