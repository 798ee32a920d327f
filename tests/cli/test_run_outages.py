"""`attention-patch run` when the server, the network or the user breaks a run off."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from mock_comfyui import CONTENT, sampling

from tools.checkout import ROOT

COMMAND = """
from tools.checkout import import_as_attention_patch
import_as_attention_patch()
from attention_patch.cli.main import main
raise SystemExit(main())
"""
ALWAYS = 1000


def saved():
    """Hidden files too."""
    return {path.name: path.read_bytes() for path in Path("output").iterdir()}


def was_cancelled(server):
    prompt_id = server.posted["prompt"][-1]["prompt_id"]
    is_deleted = server.posted["queue"] == [{"delete": [prompt_id]}]
    return is_deleted and server.posted["interrupt"] == [{"prompt_id": prompt_id}]


@pytest.fixture
def start(server, tmp_path, monkeypatch):
    """The command as a process of its own, with the workflow on its standard input."""
    monkeypatch.chdir(tmp_path)
    processes = []

    def start(*flags, **variables):
        (tmp_path / "flow.json").write_text(json.dumps(sampling()))
        with (tmp_path / "flow.json").open() as workflow:
            command = [sys.executable, "-c", COMMAND, "run", "-", "--server", server.url, *flags]
            variables = os.environ | {"PYTHONPATH": str(ROOT)} | variables
            processes.append(subprocess.Popen(command, stdin=workflow, stdout=subprocess.PIPE, env=variables))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("fault", ["cut", "cut_between_chunks", "die"])
def test_a_download_that_breaks_off_leaves_no_file(run, server, fault):
    server.faults["view"] = [fault] * ALWAYS
    code, out, err = run(sampling())
    assert code == 1 and "a.mp4 was not saved" in err and "Saved" not in out
    assert saved() == {}


def test_a_dead_server_is_waited_for_once_and_not_for_each_file(run, server):
    server.files = [f"{number}.png" for number in range(81)]
    server.faults["view"] = [None, "die"]
    started = time.monotonic()
    code, out, _ = run(sampling(), "--json")
    assert time.monotonic() - started < 20
    assert code == 1 and json.loads(out)["files"] == [str(Path("output/0.png"))]
    assert saved() == {"0.png": CONTENT}


@pytest.mark.parametrize("route", ["object_info", "queue", "history", "view"])
@pytest.mark.parametrize("fault", [502, 503, 524, "cut", "hang_up"])
def test_one_failed_request_is_tried_again(run, server, route, fault):
    server.faults[route] = [fault]
    assert run(sampling())[0] == 0
    assert not server.faults[route] and len(server.prompts) == 1 and saved() == {"a.mp4": CONTENT}


def test_a_web_page_from_a_proxy_while_waiting(run, server):
    server.faults["history"] = ["web_page"]
    assert run(sampling())[0] == 0 and saved() == {"a.mp4": CONTENT}


def test_a_server_that_stays_away(run, server):
    server.faults["history"] = [502] * ALWAYS
    code, out, err = run(sampling(), "--json")
    assert code == 1 and "lost the server" in err
    assert json.loads(out)["prompt_id"] == server.posted["prompt"][0]["prompt_id"]


def test_a_prompt_whose_answer_is_lost_runs_once(run, server):
    server.faults["prompt"] = ["hang_up"]
    assert run(sampling())[0] == 0 and len(server.prompts) == 1 and saved() == {"a.mp4": CONTENT}


def test_a_prompt_that_did_not_arrive(run, server):
    server.faults["prompt"] = [502]
    code, _, err = run(sampling())
    assert code == 1 and "502" in err and "not sent again" in err and not server.prompts


@pytest.mark.parametrize(("faults", "cause"), [([404], "the server no longer has it"), ([403], "403 Forbidden")])
def test_one_output_that_is_gone_costs_no_other(run, server, faults, cause):
    server.files = ["a.mp4", "b.mp4", "c.mp4"]
    server.faults["view"] = [None, *faults]
    code, _, err = run(sampling())
    assert code == 1 and f"b.mp4 was not saved: {cause}" in err
    assert saved() == {"a.mp4": CONTENT, "c.mp4": CONTENT}


def test_a_failed_run_keeps_its_outputs_and_ends_the_batch(run, server):
    server.messages = [["execution_error", {"node_id": "2", "node_type": "KSampler", "exception_message": "full"}]]
    code, _, err = run(sampling(), "--count", "3")
    assert code == 1 and "node 2 (KSampler) failed: full" in err
    assert len(server.prompts) == 1 and saved() == {"a.mp4": CONTENT}


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_file_stays_in_the_folder_and_replaces_none(run, server, monkeypatch, has_hard_links):
    def refuse(*_):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    Path("output").mkdir()
    Path("output/a.mp4").write_bytes(b"mine")
    server.files = ["a.mp4", "../a.mp4", "C:\\clips\\a.mp4"]
    assert run(sampling())[0] == 0
    assert saved() == {"a.mp4": b"mine", "a-1.mp4": CONTENT, "a-2.mp4": CONTENT, "a-3.mp4": CONTENT}


@pytest.mark.skipif(os.name == "nt", reason="Windows allows fewer signs")
def test_every_name_is_made_to_fit(run, server):
    long = "é" * 125
    server.files = [f"{long}.png", f"b/{long}.png", "\ud800.png", "a:b.png", "a\0.png", ".profile", "..", "a:b.png"]
    code, _, err = run(sampling())
    assert code == 1 and err.count("was not saved") == 1
    assert saved().keys() == {f"{long}.png", f"{long[1:]}-1.png", "a:b.png", "a_.png", "_profile", "_."}


def test_a_run_that_lists_no_file_says_so(run, server):
    server.files = []
    code, _, err = run(sampling())
    assert code == 0 and "nothing was saved" in err


@pytest.fixture
def requeueing(server, monkeypatch):
    """Each prompt queues the next, and the last lists the clip. Some have ended by the time that the command looks."""

    def requeueing(ended, total):
        def answer(route, rest, body, usual=server.answer):
            if not server.prompts or route not in ("queue", "history"):
                return usual(route, rest, body)
            nonlocal ended
            first = server.posted["prompt"][0]
            ids = [first["prompt_id"], "a stranger's", *map(str, range(2, total))]
            items = [[0, key, {}, {"client_id": "other" if key == ids[1] else first["client_id"]}] for key in ids]
            if route == "queue":
                return {"queue_running": items[ended : ended + 1], "queue_pending": items[ended + 1 : ended + 2]}
            ended += server.finishes and rest in ids[ended : ended + 1]
            history = {}
            for item in items[:ended]:
                name = {ids[1]: "theirs.png", ids[-1]: "clip.mp4"}.get(item[1], "cached.png")
                history[item[1]] = {"prompt": item, "outputs": {"9": {"gifs": [{"filename": name}]}}}
            count = int(server.requests[-1][0].partition("max_items=")[2] or total)
            return dict(list(history.items())[-count:])

        monkeypatch.setattr(server, "answer", answer)

    return requeueing


@pytest.mark.parametrize("ended", [2, 7, 9])
def test_a_workflow_that_queues_itself_is_followed_to_its_clip(run, requeueing, ended):
    requeueing(ended, total=9)
    assert run(sampling())[0] == 0 and saved().keys() == {"cached.png", "clip.mp4"}


def test_timeout_also_cancels_what_a_workflow_queued_itself(run, server, requeueing):
    requeueing(3, total=9)
    server.finishes = False
    code, _, err = run(sampling(), "--timeout", "0.1")
    assert code == 1 and "has not stopped yet" in err
    assert "4" in server.posted["queue"][0]["delete"] and server.posted["interrupt"][0] == {"prompt_id": "3"}


@pytest.mark.parametrize("faults", [[], ["stall"]], ids=["busy", "silent"])
def test_timeout_cancels_the_run(run, server, faults):
    server.finishes = False
    server.faults["history"] = faults
    started = time.monotonic()
    code, _, err = run(sampling(), "--timeout", "0.2")
    assert time.monotonic() - started < 20
    assert code == 1 and "did not end within 0.2 seconds" in err and was_cancelled(server)


@pytest.mark.skipif(os.name == "nt", reason="Windows ends a process without telling it")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_cancels_the_run(start, server, name):
    number = getattr(signal, name)
    # The tests themselves may run under nohup.
    before = signal.signal(number, signal.SIG_DFL)
    server.finishes = False
    process = start("--json")
    signal.signal(number, before)
    assert server.is_waited_on.wait(60)
    process.send_signal(number)
    assert json.loads(process.communicate(timeout=60)[0])["error"] == "interrupted"
    assert process.returncode == 128 + number and was_cancelled(server)


@pytest.mark.skipif(os.name == "nt", reason="Windows ends a process without telling it")
def test_half_a_file_never_has_its_name(start, server):
    server.faults["view"] = ["stall"]
    process = start()
    deadline = time.monotonic() + 60
    while server.faults["view"] and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [Path(name).suffix for name in saved()] == [".part"]
    process.terminate()
    assert process.wait(60) == 143 and saved() == {}


def test_a_home_folder_in_letters_that_the_output_cannot_show(start, tmp_path):
    home = tmp_path / "動画"
    process = start("--output=~/v", HOME=str(home), USERPROFILE=str(home), PYTHONIOENCODING="cp1252")
    assert rb"\u52d5\u753b" in process.communicate(timeout=60)[0]
    assert process.returncode == 0 and (home / "v" / "a.mp4").read_bytes() == CONTENT


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the locale does not limit a file's name")
def test_a_name_in_letters_that_the_locale_lacks(start, server):
    server.files = ["動画_1.mp4"]
    assert start(LC_ALL="C", PYTHONUTF8="0").wait(60) == 0 and saved() == {"??_1.mp4": CONTENT}
