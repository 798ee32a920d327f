"""The machine code of the kernels that `auto` and `sla` run on RTX cards, which cannot be timed here."""

import ctypes
import re
import subprocess
import sys

import pytest

from attention_patch.kernels.backends.cuda.config import AttentionConfig, PrepareConfig
from attention_patch.kernels.backends.cuda.jit import nvrtc, programs
from attention_patch.kernels.backends.cuda.sparse.config import SparseAttentionConfig
from attention_patch.kernels.cards import PV
from tools.comfyui.web_packages import _installed

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow
CHECKED_NVRTC = (13, 0)
"""Each compiler allocates registers in its own way."""
OLDER_NVRTC = "nvidia-cuda-nvrtc-cu12==12.8.93"
"""That of torch's builds for CUDA 12.8, which many users have."""
DEFAULTS = {86: PV.INT8, 89: PV.FP8_HALF, 120: PV.FP8_HALF}
KINDS = ("dense", "top-k", "sla")
SCORE_MMA = r"IMMA\.16832\.S8\.S8"


def kernel_for(kind, sm):
    tiles = PrepareConfig(sm, False, DEFAULTS[sm], head_dim=128, bf16=True, gathered=kind == "sla")
    if kind == "sla":
        return SparseAttentionConfig.choose(tiles, query_block_size=128, masked=False)
    return AttentionConfig.choose(tiles, query_block_size=128 if kind == "top-k" else None, masked=False)


@pytest.fixture(scope="module")
def older_nvrtc():
    paths = nvrtc.library_paths([_installed(OLDER_NVRTC, sys.executable) / "nvidia"], "12", sys.platform == "win32")
    return [ctypes.CDLL(str(path)) for path in paths][-1]


@pytest.mark.parametrize("sm", DEFAULTS)
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_spills_and_the_scores_keep_to_their_phase(kind, sm, tmp_path):
    if nvrtc.version() != CHECKED_NVRTC:
        pytest.skip("needs NVRTC {}.{}".format(*CHECKED_NVRTC))
    check(kind, sm, tmp_path, spills=0)


@pytest.mark.on_change(
    "NVRTC 12.8",
    files=["kernels/backends/cuda/csrc/**/*.cu*"],
    values=[sorted(kernel_for(kind, sm).defines.items()) for kind in KINDS for sm in DEFAULTS],
)
@pytest.mark.parametrize("sm", DEFAULTS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_on_nvrtc_12_8(kind, sm, tmp_path, older_nvrtc, monkeypatch):
    monkeypatch.setattr(nvrtc, "_library", lambda: older_nvrtc)
    assert nvrtc.version() == (12, 8)
    # Eight of them are loads in a main loop of 2,100 instructions.
    check(kind, sm, tmp_path, spills=12 if (kind, sm) == ("dense", 120) else 0)


def check(kind, sm, folder, spills):
    (cubin := folder / "kernel.cubin").write_bytes(programs.cubin(kernel_for(kind, sm)))
    code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)

    assert len(re.findall(r"\b(?:STL|LDL)\b", code)) <= spills
    score_mmas = [len(re.findall(SCORE_MMA, phase)) for phase in code.split("BAR.SYNC")]
    assert sum(score_mmas) == 64
    # With its third warpgroup, the dense kernel has other MMAs to run beside a softmax.
    assert next(filter(None, score_mmas)) >= (56 if kind == "dense" else 64)
