"""The Triton back end without a GPU: compiled for every architecture, and run in Triton's interpreter."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
from support import MAX_INT8_ERROR, normal

from attention_patch.kernels import selftest
from attention_patch.kernels.backends.base import Plan
from attention_patch.kernels.backends.eager.regroup import summary_probes
from attention_patch.kernels.backends.triton.backend import TritonBackend, TritonTrainingBackend
from attention_patch.kernels.call.blocks import BlockLayout
from attention_patch.kernels.call.linear_branch import LinearBranch
from attention_patch.kernels.call.validate import Options, validate, validate_trained, validate_varlen
from attention_patch.kernels.cards import AMD_ARCHITECTURES, ARCHITECTURES, PV, Card
from attention_patch.kernels.testing import fp64
from tools.checkout import ROOT, WORK

triton = pytest.importorskip("triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
LAUNCHER = "attention_patch.kernels.backends.triton.int8_launch"
INFERENCE = {"sum_tiles", "quantise_keys", "attend"}
MATRIX_INSTRUCTIONS = {"gfx1100": "wmma", "gfx1201": "wmma", "gfx942": "mfma"}
AMD_RELATIVES = ("gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1200")
MAX_SPILL_SHARE = 0.02
MAX_SPILLED_REGISTERS = 80
"""On RDNA 3: of the main loop's instructions, and in a kernel that prepares the keys. Other AMD cards have none."""
on_change = pytest.mark.on_change(
    f"Triton {triton.__version__}",
    # The files of call/ choose the kernels' block sizes, constants and strides.
    files=["kernels/backends/triton/*.py", *(f"kernels/call/{x}.py" for x in ("blocks", "linear_branch", "operands"))],
    values=[(row.triton, row.shared_kilobytes) for row in ARCHITECTURES.values()],
)


def run_on(backend, pv, spec, inputs):
    """Past the planner, which would refuse the CPU."""
    plan = Plan(spec.mode, backend.name, pv, layout=BlockLayout.requested(spec))
    out, _, name = backend.build(spec, plan).prepare(inputs).attend()[:3]
    assert name == "triton"
    return out


def infer(call):
    return run_on(TritonBackend(), PV.FP16, *call)


def calls(dtype, head_dim):
    """Between them, these take every branch of the kernels. Each comes with its exact result."""
    q, k, v = normal(1, 2, 200, 600, head_dim, dtype, key_heads=1)
    yield validate(q, k, v, Options()), fp64.attention(q, k, v)
    yield (
        validate(q, k, v, Options("sla", sparsity=0.6, regroup=False)),
        fp64.sparse_attention(q, k, v, 0.6, "summarize"),
    )
    blocks = {"block_size": (64, 64), "keep": [(70, 80)]}
    options = Options("sla", regroup=False, **blocks)
    yield validate(q, k, v, options), fp64.sparse_attention(q, k, v, 0.8, "summarize", **blocks)
    mask, blocks = torch.arange(600) % 3 > 0, torch.arange(10) != 1
    bias = (mask & blocks.repeat_interleave(64)[:600]).expand(200, -1).tril().log()
    options = Options(causal=True, block_size=(128, 64), return_lse=True)
    yield validate(q, k, v, options, mask, blocks), fp64.attention(q, k, v, bias=bias)
    bias = torch.block_diag(torch.ones(30, 400), torch.ones(170, 200)).log()
    starts = torch.tensor([0, 30, 200]), torch.tensor([0, 400, 600])
    packed = (x[0].transpose(0, 1) for x in (q, k, v))
    yield validate_varlen(*packed, *starts, Options()), fp64.attention(q, k, v, bias=bias)


def regrouped_error(queries):
    """Whole blocks with fitted summaries, in the order that the call found."""
    q, k, v = normal(1, 2, queries, 600, 40, torch.float16, key_heads=1)
    spec, inputs = validate(q, k, v, Options("sla", sparsity=0.6))
    layout = BlockLayout.requested(spec)
    call = TritonBackend().build(spec, Plan("sla", "triton", PV.FP16, layout=layout)).prepare(inputs)
    output, (query_order, key_order, *_) = call.attend(), call.grouping
    assert output.heads is None
    q, k, v, out = map(fp64.rows_in_order, (q, k, v, output.out), (query_order, key_order, key_order, query_order))
    probes = summary_probes(spec, layout, inputs)
    return fp64.error(out, fp64.sparse_attention(q, k, v, 0.6, "summarize", probes=probes))


def on_amd(gfx):
    """Gives the INT8 kernel this card's launch settings."""
    return mock.patch(f"{LAUNCHER}.card_of", lambda _: Card("card", gfx=gfx))


def outlier_errors(mode):
    """Without and with one very large value, which every query ignores."""
    q, k, v = normal(1, 1, 64, 1024, 32, torch.float16)
    q[..., 0], k[..., 0] = 16, k[..., 0] / 16
    k[:, :, 700] = 0
    k[:, :, 700, 0] = -10
    loud = v.clone()
    loud[:, :, 700] *= 10_000
    return [fp64.error(infer(validate(q, k, x, Options(mode))), fp64.attention(q, k, x)) for x in (v, loud)]


def train(dtype, head_dim, block_size, feature_map):
    """The errors of the training kernels' output and gradients, and of the output without gradients."""
    tensors = [*normal(1, 2, 200, 300, head_dim, dtype, key_heads=1), torch.randn(head_dim, head_dim) / 4]
    q, k, v, weight, bias = inputs = [x.requires_grad_() for x in (*tensors, torch.randn(head_dim) / 8)]
    options = Options(sparsity=0.4, block_size=block_size, unquantised=dtype)
    call = validate_trained(q, k, v, LinearBranch(weight, bias, feature_map), options)
    out = run_on(TritonTrainingBackend(), None, *call)
    exact, gradient = fp64.sparse_linear_attention(*inputs, 0.6, block_size, feature_map), torch.randn_like(out)
    got, wanted = ((x, *torch.autograd.grad(x, inputs, gradient.to(x))) for x in (out, exact))
    with torch.no_grad():
        inferred = run_on(TritonTrainingBackend(), None, *call)
    pairs = zip((*got, inferred), (*wanted, exact), strict=True)
    return [fp64.error(x.detach(), y.detach().double()) for x, y in pairs]


TRAINED = [((64, 64), "softmax"), ((128, 64), "elu"), ((64, 128), "relu")]


def release(module):
    return tuple(map(int, module.__version__.split(".")[:2]))


@pytest.mark.skipif(
    release(triton) < (3, 7) and release(numpy) >= (2, 4), reason="this interpreter crashes on this numpy"
)
def test_in_the_interpreter():
    if INTERPRETED:
        # The interpreter gets bf16 products wrong.
        assert all(fp64.error(infer(call), exact) <= MAX_INT8_ERROR for call, exact in calls(torch.float16, 40))
        with on_amd("gfx1100"):
            _, _, sparse, masked, _ = calls(torch.float16, 40)
            assert all(fp64.error(infer(call), exact) <= MAX_INT8_ERROR for call, exact in (sparse, masked))
        assert all(loud <= 2 * plain for plain, loud in map(outlier_errors, ("sage2", "sla")))
        assert all(regrouped_error(queries) <= MAX_INT8_ERROR for queries in (200, 600))
        assert all(error < 0.003 for kind in TRAINED for error in train(torch.float16, 32, *kind))
        features = selftest.Features("drop", (128, 64), feature_map="softmax")
        case = selftest.SelfTestCase(torch.device("cpu"), TritonTrainingBackend.name, None, torch.float16, 32, features)
        # bf16 rounds eight times as coarsely, and must pass with room too.
        assert 8 * case.error() < selftest.MAX_TRAINING_ERROR / 2
    else:
        # Triton reads the variable once, when it is imported.
        command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_in_the_interpreter"]
        assert (
            subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, cwd=ROOT, check=False).returncode == 0
        )


@pytest.mark.gpu
@pytest.mark.parametrize("gfx", MATRIX_INSTRUCTIONS)
def test_the_launch_settings_of_amd_cards_on_this_card(gfx):
    with on_amd(gfx):
        for features in (selftest.Features(causal=True, mask=True), selftest.Features("summarize", (64, 64))):
            case = selftest.SelfTestCase(torch.device("cuda", 0), "triton", PV.FP16, torch.bfloat16, 128, features)
            assert case.error() <= selftest.MAX_ERROR


@pytest.fixture
def compile_for(monkeypatch):
    """Makes every launch only compile for a card that is not there. Returns the list that gets the kernels."""
    from triton.backends.compiler import GPUTarget

    run, compiled = triton.JITFunction.run, []

    def compile_only(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    def pose_as(vendor, architecture, warp_size):
        # Triton keeps what it compiles by device, so each architecture poses as one of its own.
        absent_card = SimpleNamespace(
            get_current_target=lambda: GPUTarget(vendor, architecture, warp_size),
            get_current_device=lambda: architecture,
            get_current_stream=lambda _: 0,
        )
        monkeypatch.setenv("TRITON_CACHE_DIR", str(WORK / "triton"))
        monkeypatch.setattr(triton.runtime.driver, "_active", absent_card)
        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        return compiled

    return pose_as


@on_change
@pytest.mark.parametrize("sm", [sm for sm, row in ARCHITECTURES.items() if "triton" in row.kernels])
def test_compiles_for_every_architecture(sm, compile_for, monkeypatch):
    compiled = compile_for("cuda", sm, 32)
    for dtype, head_dim in ((torch.bfloat16, 128), (torch.float16, 64)):
        for call, _ in calls(dtype, head_dim):
            infer(call)
    monkeypatch.setattr("attention_patch.kernels.backends.triton.autograd.card_of", lambda _: Card("card", sm))
    for kind in TRAINED[:2]:
        train(torch.bfloat16, 128, *kind)
    linear = {"sum_keys", "add_means"}
    training = {"list_steps", "fwd", "bwd_dq", "bwd_dkdv", *linear, *(f"{x}_backward" for x in linear)}
    short = {"summarise_keys", "route_and_project", "fwd_with_branch"}
    assert {kernel.name for kernel in compiled} == INFERENCE | training | short
    for kernel in compiled:
        assert kernel.metadata.shared <= ARCHITECTURES[sm].shared_kilobytes * 1024, kernel.name
        assert kernel.name != "attend" or any(int8 in kernel.asm["ptx"] for int8 in ("s32.s8.s8", "kind::i8"))


def instructions_by_loop(assembly):
    """LLVM's comments after a block's label name the loop that the block heads or is in."""
    loops = {}
    for block in re.split(r"^(?=\.LBB|; %bb)", assembly, flags=re.MULTILINE):
        if header := re.search(r"Header=(BB\w+)", block) or re.match(r"\.L(BB\w+):.*Loop Header", block, re.DOTALL):
            loops.setdefault(header[1], []).extend(re.findall(r"^\t([a-z]\w+)", block, re.MULTILINE))
    return list(loops.values())


def check_amd_kernels(compile_for, gfx, dtype, chosen_calls):
    row = Card("card", gfx=gfx).architecture
    compiled = compile_for("hip", gfx, 64 if row.family == "CDNA 3" else 32)
    with on_amd(gfx):
        for call, _ in chosen_calls:
            infer(call)
    assert {kernel.name for kernel in compiled} == INFERENCE
    matrix = MATRIX_INSTRUCTIONS.get(gfx, "wmma")
    scores, values = rf"v_{matrix}_i32_\w+_iu?8", rf"v_{matrix}_f32_\w+_{'bf16' if dtype == torch.bfloat16 else 'f16'}"
    for kernel in compiled:
        assert kernel.asm["hsaco"] and kernel.metadata.shared <= row.shared_kilobytes * 1024, kernel.name
        assert kernel.name == "sum_tiles" or re.search(values, kernel.asm["amdgcn"]), kernel.name
        if kernel.name == "attend":
            loops = instructions_by_loop(kernel.asm["amdgcn"])
            (main,) = (loop for loop in loops if re.search(scores, " ".join(loop)))
            assert re.search(values, " ".join(main))
            spills = sum(name.startswith("scratch_") for name in main)
            assert spills <= (MAX_SPILL_SHARE * len(main) if row.family == "RDNA 3" else 0)
        else:
            spilled = int(re.search(r"\.vgpr_spill_count:\s+(\d+)", kernel.asm["amdgcn"])[1])
            assert spilled <= (MAX_SPILLED_REGISTERS if row.family == "RDNA 3" else 0), kernel.name


def test_every_amd_architecture_is_compiled():
    families = {row.family for row in AMD_ARCHITECTURES.values()}
    assert {Card("card", gfx=gfx).family for gfx in MATRIX_INSTRUCTIONS} == families


@pytest.mark.parametrize(
    "gfx", [*MATRIX_INSTRUCTIONS, *(pytest.param(gfx, marks=pytest.mark.every_variant) for gfx in AMD_RELATIVES)]
)
def test_sla_compiles_for_amd(gfx, compile_for):
    _, sparse, *_ = calls(torch.bfloat16, 128)
    check_amd_kernels(compile_for, gfx, torch.bfloat16, [sparse])


@pytest.mark.every_variant
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gfx", MATRIX_INSTRUCTIONS)
def test_every_kind_of_call_compiles_for_amd(gfx, dtype, head_dim, compile_for):
    check_amd_kernels(compile_for, gfx, dtype, calls(dtype, head_dim))
