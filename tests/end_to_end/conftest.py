"""The ComfyUI servers that the modules share. A worker starts each when one of its tests first asks for it.

A server's log, files and status route also hold what other tests left there.
"""

import contextlib
import functools
import json
import shutil
from collections.abc import Iterator

import pytest
from host import BACKEND, SHARED_SIZE, add_empty_models, prepare, serve, store_settings
from release_surface import RECORDED
from support import copy_checkout

from attention_patch.cli.install import FOLDER_NAME
from attention_patch.standin.finder import real_location
from tools.comfyui.pinned import find_comfyui
from tools.comfyui.server import ComfyUI
from tools.comfyui.web_packages import newest_front_end
from tools.shapes import render


@pytest.fixture(scope="session")
def comfyui(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ComfyUI]:
    base = tmp_path_factory.mktemp("comfyui")
    add_empty_models(base)
    add_empty_models(base, RECORDED / "workflows")
    with serve(base, SHARED_SIZE) as server:
        render.install_demo_model(base)
        yield server


@pytest.fixture(scope="session")
def crowded(tmp_path_factory):
    """With what users do to a ComfyUI: two clones of the pack under awkward names, and flags."""
    prepare(base := tmp_path_factory.mktemp("crowded"), SHARED_SIZE)
    shutil.rmtree(base / "custom_nodes" / FOLDER_NAME)
    for name in ("My attention-patch v1.2", "attention-patch,a.clone"):
        copy_checkout(base / "custom_nodes" / name)
    # This cache keeps a node's earlier results, which the default one does only while memory is plentiful.
    flags = ["--cache-lru", "50", *([] if real_location("sageattention") else ["--use-sage-attention"])]
    with ComfyUI(base, BACKEND, flags) as server:
        yield server


@pytest.fixture(scope="session")
def front_end(tmp_path_factory):
    """Gives the server of the "pinned" or the "newest" front end, with no settings but the given ones.

    Neither has any of the templates' models, as a new user's has not.
    """

    @functools.cache
    def start(name):
        base = tmp_path_factory.mktemp(name)
        (base / "input").mkdir()
        shutil.copy(find_comfyui() / "input" / "example.png", base / "input")
        return running.enter_context(serve(base, SHARED_SIZE, front_end=name == "pinned" or newest_front_end()))

    def with_settings(name, settings):
        store_settings(start(name).base, json.dumps(settings))
        return start(name)

    with contextlib.ExitStack() as running:
        yield with_settings


@pytest.fixture(scope="module")
def browser():
    """Not for the session, because no other event loop can run beside Playwright's."""
    # This import skips the tests where Playwright is missing.
    from editor import chromium

    with chromium() as browser:
        yield browser
