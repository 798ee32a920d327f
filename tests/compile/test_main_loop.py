"""The machine code of the kernels that `auto` and `sla` run on RTX cards, which cannot be timed here."""

import re
import subprocess

import pytest

from attention_patch.kernels.backends.cuda.config import AttentionConfig, PrepareConfig
from attention_patch.kernels.backends.cuda.jit import nvrtc, programs
from attention_patch.kernels.backends.cuda.sparse.config import SparseAttentionConfig
from attention_patch.kernels.cards import PV

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow
CHECKED_NVRTC = (13, 0)
"""Each compiler allocates registers in its own way."""
DEFAULTS = {86: PV.INT8, 89: PV.FP8_HALF, 120: PV.FP8_HALF}
SCORE_MMA = r"IMMA\.16832\.S8\.S8"


def kernel_for(kind, sm):
    tiles = PrepareConfig(sm, False, DEFAULTS[sm], head_dim=128, bf16=True, gathered=kind == "sla")
    if kind == "sla":
        return SparseAttentionConfig.choose(tiles, query_block_size=128, masked=False)
    return AttentionConfig.choose(tiles, query_block_size=128 if kind == "top-k" else None, masked=False)


@pytest.mark.parametrize("sm", DEFAULTS)
@pytest.mark.parametrize("kind", ["dense", "top-k", "sla"])
def test_nothing_spills_and_the_scores_keep_to_their_phase(kind, sm, tmp_path):
    if nvrtc.version() != CHECKED_NVRTC:
        pytest.skip("needs NVRTC {}.{}".format(*CHECKED_NVRTC))
    (cubin := tmp_path / "kernel.cubin").write_bytes(programs.cubin(kernel_for(kind, sm)))
    code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)

    assert not re.findall(r"\b(?:STL|LDL)\b", code)
    score_mmas = [len(re.findall(SCORE_MMA, phase)) for phase in code.split("BAR.SYNC")]
    assert sum(score_mmas) == 64
    # With its third warpgroup, the dense kernel has other MMAs to run beside a softmax.
    assert next(filter(None, score_mmas)) >= (56 if kind == "dense" else 64)
