"""The hook inside graphs that torch.compile makes with fullgraph."""

import newest_host
import pytest
import torch
from newest_host import Model, patch, patched_pass, tokens, tripled
from support import MAX_ERROR

from attention_patch.kernels.cards import Card
from attention_patch.kernels.testing import fp64
from attention_patch.nodes.hook.host import SLOT
from attention_patch.runtime.schedule import DENSE_BLOCK

graphs = []


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    graphs.clear()


def counting_backend(graph, inputs, **_):
    graphs.append(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def compiled(module, **options):
    return torch.compile(module, fullgraph=True, backend=counting_backend, **options)


@pytest.mark.parametrize("choice", [None, tripled], ids=["no choice", "a choice"])
def test_a_call_that_is_declined_in_a_graph_keeps_the_choice_and_is_counted(choice):
    model, x, override = Model(2, choice=choice), tokens(), patch()
    fast = compiled(model)
    with patched_pass(model, override) as options:
        out = fast(x, options)
    assert torch.equal(out, model(x, {}))
    assert override.run.stats.calls == {("ComfyUI's attention", Card("CPU").why_no_kernels): 2}


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("block", [{"containers": True}, {"passes_options": False}], ids=str)
def test_ten_blocks_share_one_graph_at_every_step(block):
    """torch compiles a function only eight times."""
    model, fast, x = Model(10, **block), Model(10, **block), tokens()
    fast.blocks = torch.nn.ModuleList(compiled(one, dynamic=False) for one in fast.blocks)
    results = []
    for one in (model, fast):
        override = patch(dense_blocks=((1, 8),))
        for sigma in (0.9, 0.3):
            with patched_pass(one, override, sigma) as options:
                results.append(one(x, options))
        assert override.run.stats.calls["sla on reference", None] == 2 and override.run.stats.calls.total() == 20
    assert all(map(torch.equal, results[:2], results[2:])) and len(graphs) == 1


@pytest.mark.usefixtures("on_reference")
def test_patched_and_plain_passes_keep_their_own_graphs_with_no_guard_on_the_options():
    def as_torch_compile_model(guards):
        return ["options" not in guard.name for guard in guards]

    model, x, override = Model(2), tokens(), patch()
    fast = compiled(model, options={"guard_filter_fn": as_torch_compile_model})
    before = fast(x, {})
    with patched_pass(model, override) as options:
        assert not torch.equal(fast(x, options), before)
    assert torch.equal(fast(x, {}), before) and override.run.stats.calls == {("sla on reference", None): 2}


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("skip_reshape", [False, True])
def test_layouts_masks_and_scale_in_a_graph_for_any_length(skip_reshape):
    def attention(q, k, v, mask, options):
        given = (q, k, v) if skip_reshape else [x.transpose(1, 2).flatten(2) for x in (q, k, v)]
        keywords = {"skip_reshape": skip_reshape, "skip_output_reshape": True, "enable_gqa": True}
        return newest_host.optimized_attention(*given, 4, mask, scale=0.07, transformer_options=options, **keywords)

    fast = compiled(attention, dynamic=True)
    for keys in (200, 300):
        q, k, v = torch.randn(2, 4, 150, 64), *torch.randn(2, 2, 2, keys, 64).clone().unbind()
        mask = (torch.arange(keys) < 170).repeat(2, 1, 1, 1)
        with patched_pass(Model(0), override := patch("sage2")) as options:
            out = fast(q, k.clone(), v.clone(), mask, options)
        assert fp64.error(out, fp64.attention(q, k[:, :, :170], v[:, :, :170], scale=0.07)) <= MAX_ERROR
        assert override.run.stats.calls == {("sage2 on reference", None): 1}
    assert len(graphs) == 1


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("containers", [False, True])
def test_outside_a_sampler_the_graph_breaks_and_the_call_runs_as_usual(containers):
    model, x, override = Model(2, containers=containers), tokens(), patch(dense_blocks=((0, 0),))
    options = {SLOT: override, "grid_sizes": (10, 8, 8)}
    assert torch.equal(torch.compile(model, backend="eager")(x, options), model(x, options))
    assert override.run.stats.calls == {("sage2 on reference", DENSE_BLOCK): 2, ("sla on reference", None): 2}
