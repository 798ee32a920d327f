"""What `attention-patch run` refuses before a ComfyUI has answered."""

import http.server
import json
import socket
import threading

import pytest

from attention_patch.cli.main import main
from tools.checkout import ROOT
from tools.comfyui import wan

VIDEO = wan.Video(128, 128, 17, steps=2)


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Its server is a port on which nothing listens."""
    monkeypatch.chdir(tmp_path)

    def run(content, *flags):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "my flow.json").write_bytes(content)
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            code = main(["run", "my flow.json", "--server", f"127.0.0.1:{closed.getsockname()[1]}", *flags])
        return code, *capsys.readouterr()

    return run


def patched():
    return wan.workflow(VIDEO, mode="auto")


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ((ROOT / "workflows" / "wan21_text_to_video.json").read_bytes(), [], "UI format"),
        (b'{"1": {"class_type": "A",\n}}', [], "not valid JSON"),
        (b"", [], "not valid JSON"),
        ('{"é": 1}'.encode("cp1252"), [], "save it as UTF-8"),
        ([], [], "not a workflow"),
        ({"1": {"inputs": {}}}, [], "has no class_type"),
        (wan.workflow(VIDEO), ["--mode", "sla"], "this workflow has none"),
        (patched(), ["--set", "steps=3"], "NODE.INPUT=VALUE"),
        (patched(), ["--set", "99.steps=3"], "no such node"),
        (patched(), ["--set", "RandomConditioning.seed=3"], "Use an id"),
        (patched(), ["--server", "ftp://127.0.0.1"], "http://HOST:PORT"),
        (patched(), ["--output", "my flow.json"], "my flow.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_goes_wrong_is_named(run, content, flags, words):
    code, out, err = run(content, *flags, "--json")
    assert code == 1 and words in err and words in json.loads(out)["error"]


def test_a_missing_file(capsys, tmp_path):
    assert main(["run", str(tmp_path / "none.json")]) == 1 and "none.json cannot be read" in capsys.readouterr().err


def test_a_server_that_is_down_or_is_something_else(run):
    code, _, err = run(patched())
    assert code == 1 and "cannot reach ComfyUI" in err
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        code, _, err = run(patched(), "--server", f"127.0.0.1:{other.server_port}")
        other.shutdown()
    assert code == 1 and "Is that a ComfyUI?" in err
