"""The calling contract of ComfyUI's attention hook."""

import copy
import pickle
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from newest_host import DEVICE, LINEAR_SIGMAS, Container
from support import MAX_ERROR, Kernel, normal

from attention_patch import KernelError, attention
from attention_patch.kernels import dispatch
from attention_patch.kernels.backends.base import Pending
from attention_patch.kernels.cards import PV, Card
from attention_patch.kernels.testing import fp64
from attention_patch.nodes.hook import host as host_module
from attention_patch.nodes.hook.override import Override
from attention_patch.nodes.models.linear_branches import LinearBranches
from attention_patch.runtime.report import call_stats
from attention_patch.runtime.settings import Settings, parse_blocks


def hook(mode="sage2", strict=False, earlier=None, dense_blocks=""):
    settings = Settings(mode, 0.75, "drop", False, strict, 0, "exact", 0.2, 0.8, parse_blocks(dense_blocks))
    return Override(settings, LINEAR_SIGMAS, DEVICE, earlier)


def flat(x):
    return x.transpose(1, 2).flatten(2)


def never_called(*_, **__):
    pytest.fail("the call went back to the host")


def only_entry(override):
    ((entry, calls),) = override.run.stats.calls.items()
    assert calls == 1
    return entry


@pytest.fixture(params=[Kernel(backend, PV.FP8).param() for backend in ("reference", "wgmma")])
def forced(request):
    with request.param.alone():
        yield request.param


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_layouts_grouped_queries_and_scale(forced, skip_reshape, skip_output_reshape, key_heads):
    inputs, override = forced.normal(2, 4, 150, 300, 64, key_heads=key_heads), hook()
    given = inputs if skip_reshape else map(flat, inputs)
    out = override(never_called, *given, 4, None, None, skip_reshape, skip_output_reshape, scale=0.07, enable_gqa=True)
    exact = fp64.attention(*inputs, scale=0.07)
    exact = exact if skip_output_reshape else flat(exact)
    assert out.shape == exact.shape and fp64.error(out, exact) <= MAX_ERROR
    assert only_entry(override) == (f"sage2 on {forced.backend}", None)


@pytest.mark.parametrize("request_", [{"low_precision_attention": False}, {"attn_precision": torch.float32}])
def test_a_model_that_wants_full_precision_gets_it(forced, request_):
    inputs, override = forced.normal(1, 2, 150, 300, 64), hook(strict=True)
    out = override(never_called, *map(flat, inputs), heads=2, **request_)
    assert fp64.error(out, flat(fp64.attention(*inputs))) < 0.005
    assert "full precision" in only_entry(override)[1]


@pytest.mark.parametrize("shape", [(30, 40), (2, 30, 40), (2, 1, 40), (2, 2, 30, 40)])
def test_a_mask_of_three_axes_starts_with_the_batch(forced, shape):
    inputs, mask = forced.normal(2, 2, 30, 40, 64), torch.rand(shape, device=forced.device) < 0.5
    out = hook("dense")(never_called, *map(flat, inputs), 2, mask=mask)
    bias = (mask[:, None] if len(shape) == 3 else mask).double().log()
    assert fp64.error(out, flat(fp64.attention(*inputs, bias=bias))) < 0.005


def test_a_declined_call_goes_to_the_host_with_every_keyword(forced):
    inputs, host, override = [flat(x).double() for x in forced.normal(1, 2, 30, 40, 64)], mock.Mock(), hook()
    keywords = {"mask": torch.zeros(30, 40, device=forced.device), "attn_precision": None, "skip_reshape": False}
    keywords |= {"skip_output_reshape": True, "scale": 0.3, "transformer_options": {}, "added_next_year": 1}
    assert override(host, *inputs, 2, **keywords) is host.return_value
    host.assert_called_once_with(*inputs, 2, **keywords)
    kernel, reason = only_entry(override)
    assert kernel == "ComfyUI's attention" and "float64" in reason


def test_calls_that_only_the_host_takes(forced):
    (q, k, v), host = forced.normal(2, 2, 30, 40, 64), mock.Mock()
    assert hook()(host, q, k[:1], v[:1], 2, skip_reshape=True) is host.return_value


@pytest.mark.parametrize("mode", ["auto", "dense", "sage2", "sage2++", "int8", "sla"])
def test_without_a_card_the_host_runs_and_the_reason_is_kept(mode):
    host, override = mock.Mock(), hook(mode)
    assert override(host, *map(flat, normal(1, 2, 30, 40, 64)), 2) is host.return_value
    assert only_entry(override) == ("ComfyUI's attention", Card("CPU").why_no_kernels)


def test_strict_raises_instead():
    with pytest.raises(KernelError, match="CPU"):
        hook(strict=True)(never_called, *map(flat, normal(1, 2, 30, 40, 64)), 2)


def test_another_nodes_hook_gets_the_declined_calls_even_through_two_patches():
    other = mock.Mock()
    first = hook(earlier=other)
    assert hook(earlier=first)(never_called, *map(flat, normal(1, 2, 30, 40, 64)), 2) is other.return_value
    assert other.call_args.args[0] is never_called and not first.run.stats.calls


def test_a_deep_copy_of_the_options_holds_the_same_hook():
    options = {"transformer_options": {"optimized_attention_override": hook("sla")}}
    assert copy.deepcopy(options) == options


def test_a_pickled_hook_computes_the_same_and_counts_for_itself(forced):
    inputs, override = [flat(x) for x in forced.normal(1, 2, 640, 640, 64)], hook("sla", dense_blocks="0")
    options = {"grid_sizes": (10, 8, 8), "block_index": 1, "sigmas": torch.tensor([0.5])}
    out = override(never_called, *inputs, 2, transformer_options=options)
    travelled = pickle.loads(pickle.dumps(override))
    assert torch.equal(travelled(never_called, *inputs, 2, transformer_options=options), out)
    assert only_entry(travelled) == only_entry(override) == (f"sla on {forced.backend}", None)


@pytest.mark.parametrize(
    ("tokens", "changes", "why"),
    [
        ((640, 640), {}, None),
        ((640, 640), {"sigma": 0.8}, None),
        ((640, 640), {"sigma": 0.81}, "sparse_start"),
        ((640, 640), {"sigma": 0.2}, "sparse_end"),
        ((640, 640), {"block_index": 29}, "dense_blocks"),
        ((640, 600), {}, "cross-attention"),
        ((512, 512), {"grid_sizes": (8, 8, 8)}, "cross-attention"),
        ((700, 700), {}, "reference tokens"),
    ],
)
def test_which_calls_are_sparse(forced, tokens, changes, why):
    options = {"sigma": 0.5, "grid_sizes": (10, 8, 8), "block_index": 3, "total_blocks": 30} | changes
    options["sigmas"] = torch.tensor([options.pop("sigma")])
    inputs, override = forced.normal(1, 2, *tokens, 64), hook("sla", dense_blocks="0,-1")
    out = override(never_called, *map(flat, inputs), 2, transformer_options=options)
    exact = fp64.attention(*inputs) if why else fp64.sparse_attention(*inputs, 0.75, "drop")
    assert fp64.error(out, flat(exact)) <= MAX_ERROR
    kernel, reason = only_entry(override)
    assert kernel == f"{'sage2' if why else 'sla'} on {forced.backend}"
    assert why in reason if why else reason is None


@pytest.mark.parametrize("mode", ["dense", "sage2", "sla"])
def test_containers_give_the_same_result_and_are_emptied(forced, mode):
    inputs, override = [flat(x) for x in forced.normal(1, 2, 640, 640, 64)], hook(mode)
    containers, options = [Container(x) for x in inputs], {"transformer_options": {"grid_sizes": (10, 8, 8)}}
    assert torch.equal(
        override.container_function(*containers, 2, **options), hook(mode)(never_called, *inputs, 2, **options)
    )
    assert only_entry(override)[0].startswith(mode) and not any(container.held for container in containers)


@pytest.mark.parametrize(
    "earlier", [None, mock.Mock(spec=[]), mock.Mock()], ids=["host", "hook", "hook with containers"]
)
def test_declined_containers_reach_whoever_is_next(monkeypatch, earlier):
    monkeypatch.setattr(host_module, "default_attention", host := mock.Mock())
    inputs = [flat(x) for x in normal(1, 2, 30, 40, 64)]
    containers = [Container(x) for x in inputs]
    next_one = getattr(earlier, "container_function", earlier or host)
    assert hook(earlier=earlier).container_function(*containers, 2, scale=0.5) is next_one.return_value
    assert next_one.call_args.args[-2] is (inputs if next_one in (host, earlier) else containers)[2]
    assert next_one.call_args.kwargs["scale"] == 0.5


@pytest.mark.parametrize(
    ("dtype", "head_dim", "fused", "frees"),
    [
        (torch.bfloat16, 64, False, True),
        (torch.bfloat16, 64, True, False),
        (torch.bfloat16, 60, False, False),
        (torch.float32, 64, False, False),
    ],
)
def test_all_heads_are_packed_at_once_only_where_that_frees_memory(on_reference, dtype, head_dim, fused, frees):
    inputs = normal(1, 2, 40, 40, head_dim, dtype)
    containers = map(Container, torch.stack(inputs) if fused else inputs)
    with mock.patch.object(dispatch, "resolve", wraps=dispatch.resolve) as resolve:
        hook().container_function(*containers, 2, skip_reshape=True)
    assert resolve.call_args.args[0].frees_keys is frees


def test_the_hook_holds_neither_k_nor_v_when_the_output_is_made(on_reference, monkeypatch):
    containers = [Container(flat(x)) for x in normal(1, 2, 30, 40, 64)]
    # A view keeps its storage alive, but need not keep the tensor that it was made from.
    storages = [weakref.ref(container.peek().untyped_storage()) for container in containers[1:]]

    def prepare(spec, inputs):
        result = dispatch.attempt(spec, inputs)

        def attend(*_):
            assert [storage() for storage in storages] == [None, None]
            return result

        return dispatch.PreparedCall(SimpleNamespace(attend=attend), None)

    monkeypatch.setattr(dispatch, "prepare", prepare)
    assert hook().container_function(*containers, 2).shape == (1, 30, 128)


@pytest.mark.parametrize(
    ("error", "why"), [(KernelError("broken"), "set aside"), (torch.cuda.OutOfMemoryError(), "out of memory")]
)
def test_containers_fall_back_from_a_kernel_that_prepares_nothing(on_reference, monkeypatch, error, why):
    inputs, override = normal(1, 2, 30, 40, 64), hook()
    monkeypatch.setattr(Pending, "attend", mock.Mock(side_effect=error))
    monkeypatch.setattr(host_module, "default_attention", host := mock.Mock())
    assert override.container_function(*map(Container, inputs), 2, skip_reshape=True) is host.return_value
    assert host.call_args.args[1] is inputs[1] and why in only_entry(override)[1]


def test_a_trained_branch_holds_at_full_precision(on_reference):
    inputs, weights, biases = normal(1, 2, 640, 640, 64), torch.randn(2, 64, 64) / 4, torch.randn(2, 64)
    override = Override(Settings("sla", 0.75, strict=True), LINEAR_SIGMAS, DEVICE)
    override.begin(LINEAR_SIGMAS, DEVICE, LinearBranches("a file", weights, biases))
    options = {"grid_sizes": (10, 8, 8), "block_index": 1}
    out = override(never_called, *map(flat, inputs), 2, attn_precision=torch.float32, transformer_options=options)
    assert fp64.error(out, flat(fp64.sparse_linear_attention(*inputs, weights[1], biases[1], 0.25, (128, 64)))) < 0.005
    assert only_entry(override) == ("sla on blockwise", "the model asked for full precision")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["sage2", "sla"])
def test_containers_lower_the_peak(mode):
    def peak(run):
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        out = run(*(Container(torch.randn(1, 16384, 1024, device="cuda", dtype=torch.bfloat16)) for _ in range(3)))
        return (torch.cuda.max_memory_allocated() - start) / out.nbytes

    override, options = hook(mode, strict=True), {"transformer_options": {"grid_sizes": (16, 32, 32)}}
    kept = peak(lambda *given: override(never_called, *(x.peek() for x in given), 8, **options))
    assert peak(lambda *given: override.container_function(*given, 8, **options)) < min(kept - 0.1, 4.2)


@pytest.mark.gpu
def test_containers_are_still_whole_when_there_is_no_scratch_space(monkeypatch):
    def fail(*_):
        raise torch.cuda.OutOfMemoryError

    inputs = normal(1, 8, 16384, 16384, 128, device="cuda")
    attention(*inputs, mode="sage2", strict=True)
    monkeypatch.setattr("attention_patch.kernels.backends.cuda.tiles.TileLauncher.pack", fail)
    monkeypatch.setattr(host_module, "default_attention", host := mock.Mock())
    (override := hook()).container_function(*map(Container, inputs), 8, skip_reshape=True)
    assert host.call_args.args[1] is inputs[1] and "out of memory" in only_entry(override)[1]


@pytest.mark.gpu
def test_counting_and_timing_never_wait_for_the_device(monkeypatch):
    inputs, override = [flat(x) for x in normal(1, 2, 640, 640, 64, device="cuda")], hook("sla", strict=True)
    options = {"transformer_options": {"grid_sizes": (10, 8, 8), "sigmas": torch.tensor([0.5], device="cuda")}}
    override(never_called, *inputs, 2, **options)
    monkeypatch.setattr(call_stats, "EVENTS_IN_FLIGHT", 2)
    # While the device is busy with this, any wait would outlast it.
    torch.cuda._sleep(4_000_000_000)
    (busy := torch.cuda.Event()).record()
    for _ in range(20):
        override(never_called, *inputs, 2, **options)
    assert not busy.query()
    ((row, calls),) = override.run.stats.calls.items()
    assert calls == 21 and override.run.stats.seconds(row) > 0
