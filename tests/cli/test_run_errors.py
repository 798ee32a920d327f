"""What `attention-patch run` refuses before it has queued anything."""

import http.server
import io
import json
import socket
import sys
import threading
import tracemalloc
import types

import pytest
from mock_comfyui import node, sampling
from PIL import Image

from attention_patch.cli.main import main
from tools.checkout import ROOT


def plain_image(kind):
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ((ROOT / "workflows" / "wan21_text_to_video.json").read_bytes(), [], "the server has no node of this type"),
        (b'{"1": {"class_type": "A",\n}}', [], "not valid JSON"),
        (b"", [], "not valid JSON: it is empty"),
        ('{"é": 1}'.encode("cp1252"), [], "save it as UTF-8"),
        ([], [], "not a workflow"),
        (b'{"1": {"class_type": "A", "inputs": {"a": %s}}}' % (b"[" * 600 + b"]" * 600), [], "100 levels of JSON"),
        ({"input": '{"a":' * 100_000}, [], "100 levels of JSON"),
        (b"[" + b"0," * 10**6 + b"0]", [], "1,000,000 values"),
        (dict.fromkeys(range(10_001), node("A")), [], "10,000 nodes"),
        (b"[" + b"9" * 5000 + b"]", [], "too many digits"),
        (sampling(x=node("AttentionPatch")), ["--set", "x.sparsity=nan"], "is not a number"),
        ({"1": {"inputs": {}}}, [], "'1' has no class_type"),
        (sampling(x={"inputs": {}}), [], "'x' has no class_type"),
        ({"input": {"prompt": "a fox"}}, [], "not a workflow"),
        ({"input": {"workflow_json": '{"1": '}}, [], "the workflow inside my flow.json is not valid JSON"),
        ({"prompt": sampling(), "extra_data": []}, [], "extra_data must be"),
        ({"prompt": sampling(), "extra_data": {"extra_pnginfo": [1]}}, [], "extra_pnginfo must be"),
        ({"workflow": sampling(), "images": [{"name": "a.png", "image": "?"}]}, [], "a.png is not valid base64"),
        (plain_image("PNG"), [], "holds no workflow"),
        (plain_image("JPEG"), [], "holds no workflow"),
        (plain_image("PNG")[:20], [], "image"),
        (b"\0\0\0\x20ftypisom" + bytes(40), [], "cut short"),
        (sampling(), ["--sparsity", "0.5"], "this workflow has none"),
        (sampling(), ["--forecast", "0.5"], "this workflow has none"),
        (sampling(), ["--mode", "auto", "--forecast", "0.5"], "has no such input on this server"),
        ({"1": node("LoadImage", image="example.png")}, ["--mode", "sla"], "no place for an Attention Patch"),
        ({"1": node("LoadImage", image="example.png")}, ["--count", "2"], "needs a seed"),
        (sampling(), ["--set", "steps=3"], "NODE.INPUT=VALUE"),
        (sampling(), ["--set", "99.steps=3"], "no such node"),
        (sampling(x=node("KSampler")), ["--set", "KSampler.seed=3"], "Use an id"),
        (sampling(x=node("Unheard")), ["--set", "x.seed=3"], "no node Unheard"),
        (sampling(), ["--server", "ftp://127.0.0.1"], "http://HOST:PORT"),
        (sampling(x=node("Unheard\x1b[2J")), ["--dry-run"], "no node Unheard"),
        (sampling(), ["--output", "my flow.json"], "my flow.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_goes_wrong_is_named(run, server, content, flags, words):
    code, out, err = run(content, *flags, "--json")
    assert code == 1 and words in err and words in json.loads(out)["error"]
    assert not server.prompts and "\x1b" not in err


@pytest.mark.parametrize("flag", ["--count=0", "--count=1.5", "--timeout=0", "--timeout=nan", "--timeout=soon"])
def test_a_number_that_makes_no_sense(run, capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        run(sampling(), flag)
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("is_piped", [False, True])
def test_a_model_given_by_mistake_is_not_read_to_its_end(capsys, tmp_path, monkeypatch, is_piped):
    with (tmp_path / "wan.safetensors").open("w+b") as model:
        model.truncate(3 << 30)
        monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(buffer=model))
        tracemalloc.start()
        code = main(["run", "-" if is_piped else model.name, "--server", "unused://"])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert code == 1 and "past the limit of 64 MB" in capsys.readouterr().err and peak < 1 << 28


def test_a_missing_file(server, capsys, tmp_path):
    assert main(["run", str(tmp_path / "none.json"), "--server", server.url]) == 1
    assert "none.json cannot be read" in capsys.readouterr().err


def test_a_clip_without_the_package_that_reads_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    code, _, err = run(b"\0\0\0\x20ftypisom")
    assert code == 1 and "pip install av" in err


def test_a_server_that_is_down_or_is_something_else(run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        code, _, err = run(sampling(), "--server", f"127.0.0.1:{closed.getsockname()[1]}")
    assert code == 1 and "cannot reach ComfyUI" in err
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        code, _, err = run(sampling(), "--server", f"127.0.0.1:{other.server_port}")
        other.shutdown()
    assert code == 1 and "Is that a ComfyUI?" in err
