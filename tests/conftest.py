import pytest
import torch

from tools.checkout import import_as_attention_patch

import_as_attention_patch()

from support import HAS_HOPPER, Backend  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("hopper") and not HAS_HOPPER:
        pytest.skip("needs a Hopper card")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTENTION_PATCH_CACHE", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def seeded_and_unforced(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delenv("ATTENTION_PATCH_BACKEND", raising=False)


@pytest.fixture(params=["reference", pytest.param("wgmma", marks=pytest.mark.hopper)])
def backend(request):
    return Backend(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
