"""The newest ComfyUI's layer-by-layer choice of attention, its containers and its memory compiler, with stand-ins."""

import contextlib
import functools
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from newest_host import HEADS, Container, Model, patch, patched_pass, tokens, tripled, wrap_attn
from torch.utils._python_dispatch import TorchDispatchMode

from attention_patch.kernels import selftest
from attention_patch.kernels.testing import fp64
from attention_patch.nodes.hook import memory_compiler
from attention_patch.nodes.hook.call import SPARSE_LAYER
from attention_patch.nodes.hook.host import SLOT
from attention_patch.runtime.token_orders import TokenOrders


@pytest.mark.parametrize("containers", [False, True])
@pytest.mark.parametrize("choice", [None, tripled], ids=["no choice", "a choice"])
def test_a_declined_call_keeps_the_layers_choice(choice, containers):
    model, x, override = Model(1, choice=choice, containers=containers), tokens(), patch()
    assert torch.equal(model(x, {SLOT: override}), model(x, {}))
    assert [kernel for kernel, _ in override.run.stats.calls] == ["ComfyUI's attention"]


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("containers", [False, True])
def test_auto_keeps_a_layers_sparse_kernel_and_a_named_mode_does_not(containers):
    def attention_comfy_kitchen_sol(*arguments, **keywords):
        return tripled(*arguments, **keywords)

    model, x = Model(2, containers=containers), tokens()
    model.blocks[1].choice.function = functools.partial(attention_comfy_kitchen_sol)
    sparse_layers = {("sage2 on reference", None): 2, ("ComfyUI's attention", SPARSE_LAYER): 2}
    for mode, calls in (("auto", sparse_layers), ("sage2", {("sage2 on reference", None): 4})):
        override = patch(mode)
        for _ in range(2):
            with patched_pass(model, override) as options:
                out = model(x, options)
        assert override.run.stats.calls == calls
        assert (fp64.error(out, model(x, {}).double()) < 0.02) == (mode == "auto")


def test_declined_containers_reach_the_host_unopened():
    def host(*_, **__):
        pytest.fail("the containers were opened")

    attention, containers = wrap_attn(host), [Container(tokens()) for _ in range(3)]
    attention.container_function = lambda *given, **_: [container.take() for container in given[:3]]
    assert len(attention(*containers, HEADS, transformer_options={SLOT: patch()})) == 3


def test_an_earlier_hook_comes_before_the_layers_choice_as_it_does_without_the_patch():
    def earlier(func, *arguments, **keywords):
        return 5 * func(*arguments, **keywords)

    model, x = Model(1, choice=tripled), tokens()
    assert torch.equal(model(x, {SLOT: patch(earlier=earlier)}), model(x, {SLOT: earlier}))


class AllocationRecord(TorchDispatchMode):
    """As the memory compiler's, its pause is a switch, and it misses whatever happens during one."""

    def __init__(self):
        super().__init__()
        self.is_paused, self.sizes, self.missed_frees, self.frees = False, [], 0, 0

    @contextlib.contextmanager
    def pause(self):
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        out = operator(*arguments, **(keywords or {}))
        if isinstance(out, torch.Tensor) and not operator.is_view and not self.is_paused:
            self.sizes.append(out.nbytes)
            weakref.finalize(out.untyped_storage(), self.free)
        return out

    def free(self):
        self.frees += 1
        self.missed_frees += self.is_paused


@pytest.fixture
def record(monkeypatch):
    record = AllocationRecord()
    monkeypatch.setitem(sys.modules, memory_compiler.PREFETCH, SimpleNamespace(pause_malloc_graph=record.pause))
    return record


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("containers", [False, True])
def test_the_memory_compiler_gets_the_scratch_space_and_nothing_that_lasts(record, monkeypatch, containers):
    """Over a dense step and a sparse one, with their self-tests, kept token orders and measurements."""
    monkeypatch.setattr(selftest, "passed", type(selftest.passed)(set))
    model, x, override, kept = Model(2, containers=containers), tokens(), patch(), TokenOrders(10**6, cfg_passes=2)
    for sigma in (0.9, 0.3):
        orders = kept.begin_pass(override.run.step(sigma), x.device, x)
        with patched_pass(model, override, sigma, orders) as options, record:
            model(x, options)
        orders.commit()
    assert selftest.passed and kept.bytes and override.run.stats.sparse_work["sla on reference", None].errors()
    # By itself, each block makes q, k, v and its sum.
    assert record.frees == len(record.sizes) > 4 * 2 * 2 and not record.missed_frees


@pytest.mark.usefixtures("on_reference")
def test_a_pause_of_the_models_outlasts_a_call(record):
    host, x = sys.modules[memory_compiler.PREFETCH], tokens()
    with memory_compiler.respecting_pauses(), host.pause_malloc_graph(), record:
        Model(2)(x, {SLOT: patch("sage2")})
    assert record.sizes == [] and host.pause_malloc_graph == record.pause
