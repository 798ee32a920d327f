import json

import pytest
from mock_comfyui import MockComfyUI

from attention_patch.cli.main import main
from attention_patch.cli.run import client, connection


@pytest.fixture
def server(monkeypatch):
    """The command is impatient with it, to keep the tests short."""
    monkeypatch.setattr(connection, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0.5)
    monkeypatch.setattr(client, "OUTAGE_SECONDS", 0.5)
    monkeypatch.setattr(client, "VALIDATION_SECONDS", 0.01)
    monkeypatch.setattr(client, "STOP_SECONDS", 0.1)
    with MockComfyUI() as server:
        yield server


@pytest.fixture
def run(server, tmp_path, capsys, monkeypatch):
    """`attention-patch run` on a file with this content. Returns the exit code and what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(content, *flags, name="my flow.json"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return main(["run", name, "--server", server.url, *flags]), *capsys.readouterr()

    return run
