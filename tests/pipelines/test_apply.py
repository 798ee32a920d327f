"""apply() beside whatever else is done to a model, and on models that it does not know."""

import copy
import gc
import io
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from patched import BACKEND, DEVICE, apply, calls_by_reason, placed, run
from tiny_diffusers import VIDEO, diffusers, flux, generate, qwen_image, wan, wan_pipeline
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import attention_patch
from attention_patch import KernelError
from attention_patch.kernels.testing import fp64
from attention_patch.runtime.model_pass import UNLOCATED
from tools.checkout import ROOT

TOP_K = {"mode": "sla", "skipped": "drop", "regroup": False}


class Plain(torch.nn.Module):
    def forward(self, x, **options):
        return functional.scaled_dot_product_attention(x, x.flip(-1), x, **options)


def traces(model):
    return [(sorted(vars(x)), len(x._forward_hooks), len(x._forward_pre_hooks)) for x in model.modules()]


def test_a_second_apply_replaces_the_first_and_remove_leaves_nothing(calls):
    model, inputs = placed(*wan(layers=1))
    before, exact = traces(model), run(model, inputs)
    first, second = apply(model, "int8"), apply(model, **TOP_K)
    first.remove()
    run(model, inputs)
    assert [call.spec.mode for call in calls] == ["sla", "sla"]
    assert first.report()["kernels"] == []
    assert "replaced" in first.report()["warnings"][0]
    second.remove()
    second.remove()
    assert traces(model) == before
    assert torch.equal(run(model, inputs), exact)


def test_other_models_and_threads_are_left_alone_even_after_an_interrupt(calls):
    (model, inputs), x = placed(*wan(layers=1)), torch.randn(1, 2, 100, 32, device=DEVICE)
    exact, results = Plain()(x), []

    def interrupt(*_):
        thread = threading.Thread(target=lambda: results.append(Plain()(x)))
        thread.start()
        thread.join()
        raise KeyboardInterrupt

    apply(model, **TOP_K)
    with model.blocks[0].attn1.to_q.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        run(model, inputs)
    assert torch.equal(results[0], exact)
    assert torch.equal(Plain()(x), exact)
    assert not calls
    run(model, inputs)
    assert calls[0].is_sparse


def test_two_threads_in_one_model_keep_their_own_text(calls):
    model, inputs = placed(*flux())
    apply(model, **TOP_K)
    both_inside = threading.Barrier(2, timeout=60)
    model.x_embedder.register_forward_hook(lambda *_: (both_inside.wait(), None)[1])
    shorter = {"encoder_hidden_states": inputs["encoder_hidden_states"][:, :9], "txt_ids": inputs["txt_ids"][:9]}
    threads = [threading.Thread(target=torch.no_grad()(run), args=(model, x)) for x in (inputs, inputs | shorter)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [call.spec.keep for call in calls] == [((0, call.inputs.k.shape[2] - VIDEO),) for call in calls]
    assert [call.is_sparse for call in calls] == [True] * 4


def test_copies_are_unpatched_and_the_handle_keeps_no_model_alive(calls):
    model, inputs = placed(*wan(layers=1))
    exact, patch, file = run(model, inputs), apply(model, **TOP_K), io.BytesIO()
    torch.save(model, file)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(run(other, inputs), exact)
    assert not calls
    run(model, inputs)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert calls_by_reason(patch)[None] == 1


def test_diffusers_hooks_may_come_and_go(calls):
    pipeline, inputs = placed(*wan_pipeline(layers=2))
    model = pipeline.transformer
    model.enable_cache(diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500))
    patch = apply(pipeline, strict=True, **TOP_K)
    generate(pipeline, inputs, steps=1)
    model.disable_cache()
    # This one skips all blocks but the first, from the second step on.
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e9))
    model.enable_group_offload(torch.device(DEVICE), offload_type="block_level", num_blocks_per_group=1)
    generate(pipeline, inputs, steps=2)
    assert sum(call.is_sparse for call in calls) == 2 + 3
    assert patch.report()["warnings"] == []


@pytest.mark.parametrize("offloads_first", [False, True])
def test_accelerates_offload_hooks_may_come_and_go(offloads_first, calls):
    hooks = pytest.importorskip("accelerate.hooks")
    model, x = Plain(), torch.randn(1, 2, 100, 32, device=DEVICE)
    model.weight = torch.nn.Parameter(torch.ones(1))
    if offloads_first:
        hooks.add_hook_to_module(model, hooks.CpuOffload(DEVICE))
    patch = apply(model)
    for _ in range(2):
        model(x)
        hooks.add_hook_to_module(model, hooks.CpuOffload(DEVICE))
    patch.remove()
    model(x)
    assert len(calls) == 2
    assert hooks.remove_hook_from_module(model).forward.__self__ is model


@pytest.mark.parametrize("how", ["blocks", "in place", "wrapped"])
def test_a_full_graph_follows_the_schedule_without_compiling_again(how, calls):
    pipeline, inputs = placed(*wan_pipeline(layers=3))
    settings = TOP_K | {"sparse_start": 0.5, "dense_blocks": "1"}
    with apply(pipeline, **settings) as eager:
        wanted = generate(pipeline, inputs, steps=2)
    torch.compiler.reset()
    options = {"backend": CompileCounterWithBackend("eager"), "fullgraph": True}
    if how == "wrapped":
        pipeline.transformer = torch.compile(pipeline.transformer, **options)
    patch = apply(pipeline, **settings)
    if how == "blocks":
        pipeline.transformer.compile_repeated_blocks(**options)
    if how == "in place":
        pipeline.transformer.compile(**options)
    assert fp64.error(generate(pipeline, inputs, steps=2), wanted) < 1e-6
    assert calls_by_reason(patch) == calls_by_reason(eager)
    assert options["backend"].frame_count == 1
    torch.compiler.reset()


def test_an_unknown_model_runs_in_8_bits_and_skips_nothing(calls):
    x = torch.randn(2, 1, 2, 300, 32, device=DEVICE)
    patch = apply(model := Plain(), "sla")
    exact = fp64.attention(x[:, 0], x[:, 0].flip(-1), x[:, 0], bias=torch.ones(300, 300, device=DEVICE).tril().log())
    assert fp64.error(model(x, is_causal=True)[:, 0], exact) < 0.042
    assert (calls[0].is_sparse, calls[0].result.run.backend) == (False, BACKEND)
    assert patch.report()["warnings"] == [f"sla skipped nothing in Plain: {UNLOCATED}."]
    apply(model, "sla", strict=True)
    with pytest.raises(KernelError, match="sla skipped nothing"):
        model(x)


def test_a_subclass_with_its_own_forward_is_unknown(calls):
    model, inputs = placed(*wan(layers=1))

    class Longer(type(model)):
        def forward(self, **inputs):
            return super().forward(**inputs)

    model.__class__ = Longer
    patch = apply(model, "sla")
    run(model, inputs)
    assert calls_by_reason(patch) == {UNLOCATED: 2}


def test_our_function_in_torchs_place_still_reaches_the_patch(calls, monkeypatch):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", attention_patch.scaled_dot_product_attention)
    model, inputs = placed(*wan(layers=1))
    apply(model, **TOP_K)
    run(model, inputs)
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    run(model, inputs)
    torch.compiler.reset()
    assert [call.is_sparse for call in calls] == [True, False] * 2


@pytest.mark.parametrize("how", ["eager", "compiled", "in torch's place", "both"])
def test_layer_skipping_still_sees_the_call(how, calls, monkeypatch):
    if how == "compiled" and torch.__version__ < "2.12":
        pytest.skip("this Dynamo cannot trace diffusers' own layer skipping")
    model, inputs = placed(*qwen_image())
    whole = run(model, inputs)
    if how in ("in torch's place", "both"):
        monkeypatch.setattr(functional, "scaled_dot_product_attention", attention_patch.scaled_dot_product_attention)
    unpatched = copy.deepcopy(model)
    if how != "in torch's place":
        apply(model, "int8")
    config = diffusers.LayerSkipConfig(
        [0], "transformer_blocks", skip_attention=False, skip_attention_scores=True, skip_ff=False
    )
    for each in (model, unpatched):
        diffusers.apply_layer_skip(each, config)
    if how == "compiled":
        model.compile(backend="eager", fullgraph=True)
    out, count = run(model, inputs), len(calls)
    torch.compiler.reset()
    monkeypatch.undo()
    skipping = run(unpatched, inputs)
    assert count == 1 and fp64.error(out, skipping) < fp64.error(whole, skipping) / 10


def test_a_branch_that_diffusers_leaves_out_is_refused(tmp_path):
    model, _ = wan(layers=1)
    model.blocks[0].attn1.proj_l = torch.nn.Linear(32, 32)
    model.save_pretrained(tmp_path / "transformer")
    for each in (model, type(model).from_pretrained(tmp_path, subfolder="transformer")):
        for mode in ("auto", "sla"):
            with pytest.raises(ValueError, match=r"trained with a linear branch.*SparseLinearAttention"):
                apply(each, mode)
        assert apply(each, "sla", skipped="summarize").settings.mode == "sla"


def test_gradients_are_exact():
    model, inputs = placed(*wan(layers=1))
    model.enable_gradient_checkpointing()

    @torch.enable_grad()
    def gradient():
        return torch.autograd.grad(run(model, inputs).square().sum(), model.blocks[0].attn1.to_q.weight)[0]

    exact, patch = gradient(), apply(model, "sla")
    assert fp64.error(gradient(), exact) < 1e-5
    assert all("gradients" in reason for reason in calls_by_reason(patch))


def test_without_a_card_it_is_torchs_attention_and_says_so(monkeypatch, caplog):
    monkeypatch.delenv("ATTENTION_PATCH_BACKEND")
    model, inputs = wan(layers=1)
    exact, patch = run(model, inputs), apply(model, "sla")
    assert torch.equal(run(model, inputs), exact)
    assert [row["kernel"] for row in patch.report()["kernels"]] == ["torch's attention"]
    assert "NVIDIA" in caplog.text
    apply(model, "sla", strict=True)
    with pytest.raises(KernelError, match="NVIDIA"):
        run(model, inputs)


def test_a_model_that_never_calls_sdpa_and_an_output_that_is_not_finite_are_named():
    model, x = torch.nn.Linear(2, 2), torch.full((2,), torch.nan)
    patch = apply(model)
    model(x)
    never_called, not_finite = reversed(patch.report()["warnings"])
    assert never_called.startswith("Never called")
    assert "NaN" in not_finite
    apply(model, strict=True)
    with pytest.raises(KernelError, match="Never called"):
        model(x)


@pytest.mark.parametrize(
    "bad",
    [
        {"mode": "fast"},
        {"sparsity": 1},
        {"sparse_start": 0.9, "sparse_end": 0.1},
        {"dense_blocks": "first"},
        {"skipped": "all"},
        {"max_error": -1},
        {"references": "none"},
        {"scheduler": "euler"},
        {"forecast": 1.5},
        {"forecast": "0.5"},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_a_bad_setting_is_named_and_leaves_the_earlier_patch(bad, calls):
    apply(model := Plain())
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(bad))}"):
        apply(model, **bad)
    model(torch.randn(1, 1, 50, 32, device=DEVICE))
    assert len(calls) == 1


def test_only_a_pipeline_or_a_module_is_taken():
    with pytest.raises(TypeError, match="not str"):
        apply("Wan")


def test_it_imports_neither_diffusers_nor_comfyui_and_hides_no_package_named_kernels(tmp_path):
    (tmp_path / "kernels.py").write_text("OWNER = 'another'")
    program = (
        "import sys, tools, torch, attention_patch; attention_patch.apply(torch.nn.Identity()).report();"
        "assert not {'diffusers', 'transformers', 'comfy', 'comfy_api'} & set(sys.modules);"
        "sys.path.insert(1, sys.argv[1]); import kernels; assert kernels.OWNER == 'another'"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, check=True)
