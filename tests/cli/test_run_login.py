"""How `attention-patch run` finds a server and logs in, and who sees its secrets."""

import base64
import socket

import pytest
from mock_comfyui import MockComfyUI, sampling

from attention_patch import __version__
from attention_patch.cli.run import client

SECRET = "s3cret"


def with_secrets(server):
    address = server.url.replace("//", f"//me:{SECRET}%2F@é@")
    return "--server", f"{address}/?token={SECRET}", "--header", f"x-key: {SECRET} 2\r\n"


def test_every_request_logs_in_and_names_the_command(run, server):
    assert run(sampling(), *with_secrets(server))[0] == 0
    login = "Basic " + base64.b64encode(f"me:{SECRET}/@é".encode()).decode()
    assert {path[:3] for path, _ in server.requests} >= {"/ws", "/pr", "/vi"}
    for path, headers in server.requests:
        assert path.endswith(f"token={SECRET}") and path.count("?") == 1
        assert (headers["Authorization"], headers["X-Key"]) == (login, f"{SECRET} 2")
        assert headers.get_all("User-Agent") == [f"attention-patch/{__version__}"]


@pytest.mark.parametrize("route", ["ws", "view"])
def test_a_redirect_takes_no_header_to_another_host(run, server, route):
    with MockComfyUI() as other:
        server.elsewhere = other.url
        server.faults[route] = ["redirect"]
        assert run(sampling(), *with_secrets(server))[0] == 0
    assert len(other.requests) == (route == "view")
    assert not any(headers["Authorization"] or headers["X-Key"] for _, headers in other.requests)


def test_a_redirect_within_the_server_stays_logged_in(run, server):
    server.elsewhere = server.url
    server.faults["view"] = ["redirect"]
    assert run(sampling(), *with_secrets(server))[0] == 0
    assert [headers["X-Key"] for path, headers in server.requests if path.startswith("/view")] == [f"{SECRET} 2"] * 2


@pytest.mark.parametrize(("fault", "words"), [(401, "Check the login"), (502, "502"), ("web_page", "login page")])
def test_a_failure_prints_no_secret(run, server, fault, words):
    server.faults["object_info"] = [fault] * 100
    code, out, err = run(sampling(), *with_secrets(server), "--json")
    assert code == 1 and words in err and SECRET not in out + err


@pytest.mark.parametrize(
    "flag",
    [
        f"--server=ftp://me:{SECRET}@127.0.0.1:PORT",
        f"--server=me:{SECRET}/x@127.0.0.1:PORT",
        f"--server=127.0.0.1:PORT#{SECRET}@127.0.0.1:PORT",
        f"--server=me:[{SECRET}]@127.0.0.1:PORT",
        f"--header=Bearer {SECRET}",
        f"--header=X-Key: {SECRET}\nHost: x",
        f"--header=X-Key: {SECRET}…",
        f"--set=api_key={SECRET}",
    ],
)
def test_a_mistyped_secret_is_refused_and_not_printed(run, server, flag):
    code, out, err = run(sampling(), flag.replace("PORT", str(server.server_port)), "--json")
    assert code == 1 and "write it as" in err and SECRET not in out + err and not server.requests


@pytest.mark.parametrize("words", [["--header", "Authorization:", "Bearer", SECRET], [f"--heeder=X-Key:{SECRET}"]])
def test_stray_words_are_not_printed(run, capsys, words):
    with pytest.raises(SystemExit, match="2"):
        run(sampling(), *words)
    assert SECRET not in capsys.readouterr().err


def test_the_port_of_the_older_desktop_is_tried_only_without_an_address(server, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        default, typed = (f"http://127.0.0.1:{closed.getsockname()[1]}" for _ in range(2))
        monkeypatch.setattr(client, "DEFAULT_SERVER", default)
        monkeypatch.setattr(client, "DESKTOP_SERVER", server.url)
        assert client.Client.find(typed, []).url == typed and not server.requests
        assert client.Client.find(default, []).url == server.url
        server.faults["queue"] = ["web_page"]
        assert client.Client.find(default, [f"X-Key: {SECRET}"]).url == default
        assert not any(headers["X-Key"] for _, headers in server.requests)
