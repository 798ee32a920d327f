"""The ComfyUI that the modules share. One that needs flags, a front end or other packs overrides `comfyui`."""

from collections.abc import Iterator

import pytest
from host import SHARED_SIZE, add_empty_models, serve
from release_surface import RECORDED

from tools.comfyui.server import ComfyUI
from tools.shapes import render


@pytest.fixture(scope="session")
def comfyui(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ComfyUI]:
    """Its log, its files and its status route also hold what other tests left there."""
    base = tmp_path_factory.mktemp("comfyui")
    add_empty_models(base)
    add_empty_models(base, RECORDED / "workflows")
    with serve(base, SHARED_SIZE) as server:
        render.install_demo_model(base)
        yield server
