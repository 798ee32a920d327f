"""apply() on each of diffusers' models that sla knows. The tests find the text and the masks by themselves."""

import sys

import pytest
import torch
from patched import BACKEND, apply, calls_by_reason, placed, run
from tiny_diffusers import FRAME, MODELS, PROMPT, TEXT, VIDEO, diffusers, wan_animate_2
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from attention_patch.kernels.testing import fp64
from attention_patch.pipelines.families import FAMILIES
from attention_patch.pipelines.model_pass import OWN_ORDER

FIRST, LAST = range(FRAME), range(VIDEO - FRAME, VIDEO)
REFERENCES = dict.fromkeys(["Wan", "HunyuanVideo", "LTX", "LTX-2", "H3", "H3 Image", "Qwen-Image 2.1"], FIRST)
REFERENCES |= dict.fromkeys(["Flux", "Flux 2", "Qwen-Image", "Flux 3"], LAST)


def first_long_call(model, inputs):
    """q, k, v and the mask, as the unpatched model gives them to torch."""
    seen = []

    class Listener(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.scaled_dot_product_attention:
                seen.append(dict(zip(("query", "key", "value"), args, strict=False)) | kwargs)
            return func(*args, **kwargs or {})

    with Listener():
        run(model, inputs)
    call = next(call for call in seen if call["key"].shape[2] >= VIDEO)
    return call["query"], call["key"], call["value"], call.get("attn_mask")


def video_tokens(model, inputs):
    """In the first block, only their keys depend on the latent."""
    names = inputs.keys() & {"x", "hidden_states", "image_cond_hidden_states"}
    other = inputs | {name: tree_map_only(torch.Tensor, torch.randn_like, inputs[name]) for name in names}
    return (first_long_call(model, inputs)[1] != first_long_call(model, other)[1]).any(3)[0, 0].cpu()


def kept(call):
    flags = torch.zeros(call.inputs.k.shape[2], dtype=torch.bool)
    for span in call.spec.keep:
        flags[slice(*span)] = True
    return flags


def test_every_family_is_tested():
    assert {type(build()[0]).__name__ for build in (*MODELS.values(), lambda: wan_animate_2(1))} == set(FAMILIES)


@pytest.mark.parametrize("name", MODELS)
def test_only_the_video_is_skipped(name, calls):
    model, inputs = placed(*MODELS[name]())
    is_video = video_tokens(model, inputs)
    assert is_video.sum() == VIDEO
    q, k, v, mask = first_long_call(model, inputs)
    patch = apply(model, "sla", sparsity=0.75, skipped="drop", regroup=False, sparse_start=0.45, strict=True)
    run(model, inputs)

    sparse = [call for call in calls if call.is_sparse]
    assert len(sparse) == 2 + (name == "VACE")
    assert all(call.result.run.backend == BACKEND for call in calls)
    assert all(torch.equal(kept(call), ~is_video) for call in sparse)
    assert patch.report()["warnings"] == []

    out = sparse[0].result.out
    exact = fp64.attention(q, k, v, bias=None if mask is None else mask.double().log())
    is_seen = torch.ones_like(is_video) if mask is None else mask[0, 0, 0].cpu()
    assert mask is None or all(torch.equal(call.inputs.mask.flatten().cpu(), is_seen) for call in sparse)
    # Where there are fewer queries than keys, they are the last.
    is_video, is_seen = is_video[-q.shape[2] :], is_seen[-q.shape[2] :]
    assert fp64.error(out[:, :, is_video], exact[:, :, is_video]) > 0.06
    if not is_video.all():
        assert fp64.error(out[:, :, is_seen & ~is_video], exact[:, :, is_seen & ~is_video]) < 0.042


@pytest.mark.parametrize("name", REFERENCES)
def test_exact_references(name, calls):
    model, inputs = placed(*MODELS[name]())
    wanted = ~(is_video := video_tokens(model, inputs))
    wanted[is_video.nonzero()[REFERENCES[name], 0]] = True
    apply(model, "sla", references="exact", skipped="drop", regroup=False, strict=True)
    run(model, inputs)
    assert [torch.equal(kept(call), wanted) for call in calls if call.is_sparse] == [True, True]


@pytest.mark.parametrize("name", ["HunyuanVideo", "LTX", "Qwen-Image"])
def test_padding_stays_hidden(name):
    model, inputs = placed(*MODELS[name]())
    exact = run(model, inputs)
    apply(model, "sla", strict=True)

    def change_from_other_tokens(tokens):
        text = inputs["encoder_hidden_states"].clone()
        text[:, tokens] = 3 * torch.randn_like(text[:1, :1])
        return fp64.error(run(model, inputs | {"encoder_hidden_states": text}), out)

    out = run(model, inputs)
    assert fp64.error(out, exact) < 0.02
    assert change_from_other_tokens(slice(PROMPT, TEXT)) < change_from_other_tokens(slice(TEXT - PROMPT)) / 10


def test_wan_animate_2_shows_each_frame_what_its_own_mask_does(calls, monkeypatch):
    size, (model, (poses, step)) = 15 * 15, placed(*wan_animate_2(15))
    source, processors, exact = sys.modules[type(model).__module__], model.attn_processors, []
    monkeypatch.setattr(source, "create_block_mask", lambda rule, **_: rule)

    def under_its_rule(q, k, v, attn_mask, **_):
        rows, columns = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
        bias = attn_mask and attn_mask(0, 0, rows[:, None], columns).double().log()
        exact.append(fp64.attention(*(x.transpose(1, 2) for x in (q, k, v)), bias=bias))
        return exact[-1].transpose(1, 2).to(q.dtype)

    with monkeypatch.context() as patched:
        patched.setattr(source, "dispatch_attention_fn", under_its_rule)
        run(model, poses), run(model, step)
    apply(model, "int8")
    run(model, step)
    assert fp64.error(torch.cat([call.result.out for call in calls[:4]], 2), exact[2][:, :, : 4 * size]) < 0.02

    calls.clear()
    patch = apply(model, "sla", skipped="drop", regroup=False, strict=True)
    run(model, poses), run(model, step)
    assert [call.spec.keep for call in calls if call.is_sparse] == [(), *[((4 * size, 5 * size),)] * 3]
    assert patch.report()["warnings"] == [] and model.attn_processors == processors


def test_h3_counts_its_timesteps_the_other_way(calls):
    (model, inputs), scheduler = placed(*MODELS["H3"]()), diffusers.MiniMaxH3Scheduler()
    scheduler.set_timesteps(5)
    apply(model, "sla", skipped="drop", regroup=False, sparse_start=0.5, scheduler=scheduler)
    for timestep in scheduler.timesteps:
        inputs["timestep"][0] = timestep
        run(model, inputs)
    assert [call.is_sparse for call in calls[::2]] == [False, False, True, True]


def test_text_as_long_as_the_video_is_not_taken_for_it():
    model, inputs = MODELS["Wan"]()
    model, inputs = placed(model, inputs | {"encoder_hidden_states": torch.randn(1, VIDEO, 16)})
    patch = apply(model, "sla", skipped="drop", regroup=False)
    run(model, inputs)
    assert calls_by_reason(patch) == {None: 2, "cross-attention is never sparse": 2}


@pytest.mark.parametrize(("name", "blocks", "sparse"), [("Flux", "-1", [1, 0]), ("VACE", [0], [0, 0, 1])])
def test_dense_blocks_count_through_the_model(name, blocks, sparse, calls):
    model, inputs = placed(*MODELS[name]())
    apply(model, "sla", dense_blocks=blocks, skipped="drop", regroup=False)
    run(model, inputs)
    assert [call.is_sparse for call in calls if call.inputs.k.shape[2] >= VIDEO] == sparse


@pytest.mark.parametrize("cause", ["processor", "context parallelism"])
def test_nothing_is_skipped_where_the_text_may_have_moved(cause, calls):
    model, inputs = placed(*MODELS["Flux"]())
    patch = apply(model, "sla")
    stock = type(next(iter(model.attn_processors.values())))

    class Custom(stock):
        def __call__(self, attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb):
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)

    class Split(stock):
        """As on several cards, but for the exchange, which needs a process for each."""

        _parallel_config = diffusers.ParallelConfig(diffusers.ContextParallelConfig(ulysses_degree=2))

    model.set_attn_processor(Custom() if cause == "processor" else Split())
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(
            "diffusers.models.attention_dispatch._templated_context_parallel_attention",
            lambda *qkv, **_: torch.nn.functional.scaled_dot_product_attention(
                *[x.transpose(1, 2) for x in qkv[:3]]
            ).transpose(1, 2),
        )
        run(model, inputs)
    assert calls_by_reason(patch) == {OWN_ORDER: 2}
    assert not any(call.is_sparse for call in calls)
    assert OWN_ORDER in patch.report()["warnings"][0]
