"""Files as people have them load with the right values. A broken one gets an error with its name and the cause."""

import io
import json
import os
import re
import uuid

import pytest
import torch
from host import ROUNDING, needs, store, weights_with_branches
from model_graphs import SAVED_PREFIX, SIZE, assert_same_branch, flattened, node, ours, sampling, stored, weights_of
from safetensors.torch import save

from attention_patch.cli.run.workflow import RunError
from attention_patch.kernels.testing import fp64
from tools.comfyui import wan

pytestmark = pytest.mark.xdist_group("loader files")
TRAINED = weights_with_branches(SIZE)
PLAIN = {key: x for key, x in TRAINED.items() if "proj_l" not in key}


def pickled(content):
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def write(comfyui, suffix, content):
    path = comfyui.base / "models" / "diffusion_models" / f"{uuid.uuid4().hex}{suffix}"
    path.write_bytes(content)
    return path


def assert_refused(comfyui, name, cause, loader=ours):
    with pytest.raises(RunError, match=rf"{re.escape(name)}: .*{cause}"):
        comfyui.run(flattened("save", node("ModelSave", model=loader(name), filename_prefix="refused")))


def without(weights, *starts):
    return {key: x for key, x in weights.items() if not key.startswith(starts)}


def prefixed(weights, prefix=SAVED_PREFIX):
    return {prefix + key: x for key, x in weights.items()}


def halved(weights):
    return {key: x / 2 for key, x in weights.items()}


TRAINING_CHECKPOINTS = {
    "model and epoch": lambda x: {"model": x, "epoch": 3},
    "flat, with extras": lambda x: x | {"epoch": 3, 7: None, "ema": halved(x)},
    "ema and optimizer": lambda x: {
        "ema": halved(x),
        "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}},
        "step": torch.tensor(9),
        "model_state_dict": x,
    },
    "nested under other names": lambda x: {"run": {"dit": x}, "rng": {"a": torch.ones(1)}},
}


@pytest.mark.parametrize("weights", [PLAIN, TRAINED], ids=["plain", "trained"])
@pytest.mark.parametrize("form", TRAINING_CHECKPOINTS)
def test_a_training_checkpoint_loads(comfyui, form, weights):
    path = write(comfyui, ".pth", pickled(TRAINING_CHECKPOINTS[form](weights)))
    torch.testing.assert_close(weights_of(comfyui, ours(path.name)), weights, check_dtype=False, rtol=0.004, atol=1e-6)


def in_fp8(weights):
    """The stored tensors, the names of the quantised layers, and the weights that they stand for."""
    layers = [key.removesuffix(".weight") for key, x in weights.items() if key.startswith("blocks") and x.ndim == 2]
    tensors, values = dict(weights), dict(weights)
    for layer in layers:
        scale = weights[f"{layer}.weight"].float().abs().max() / 400
        rounded = (weights[f"{layer}.weight"].float() / scale).to(torch.float8_e4m3fn)
        tensors |= {f"{layer}.weight": rounded, f"{layer}.weight_scale": scale}
        values[f"{layer}.weight"] = rounded.float() * scale
    return tensors, layers, values


def with_metadata(tensors, layers):
    formats = {layer: {"format": "float8_e4m3fn", "full_precision_matrix_mult": True} for layer in layers}
    return save(tensors, {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": formats})})


@pytest.mark.parametrize(("prefix", "layer_prefix"), [(SAVED_PREFIX, SAVED_PREFIX), (SAVED_PREFIX, ""), ("", "")])
def test_an_fp8_file_with_metadata(comfyui, prefix, layer_prefix):
    needs(comfyui, "0.30.0")
    tensors, layers, values = in_fp8(TRAINED)
    path = write(comfyui, ".safetensors", with_metadata(prefixed(tensors, prefix), [layer_prefix + x for x in layers]))
    saved = weights_of(comfyui, ours(path.name))
    assert_same_branch(saved, values)
    names = (path.name, stored(comfyui, saved), stored(comfyui, values))
    loaded, again, expected = (wan.sample(comfyui, sampling(ours(name), mode="sla")).latent for name in names)
    assert fp64.error(loaded, expected.double()) < 0.02 and fp64.error(again, loaded.double()) <= ROUNDING


def test_an_fp8_file_in_the_older_form(comfyui):
    tensors, _, values = in_fp8(TRAINED)
    tensors = {key.replace("weight_scale", "scale_weight"): x for key, x in tensors.items()}
    name = stored(comfyui, tensors | {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)})
    assert_same_branch(weights_of(comfyui, ours(name)), values)


@pytest.mark.parametrize("layer", ["blocks.1.ffn.2", "blocks.1.self_attn.attn_op.local_attn.proj_l"])
def test_an_fp8_file_that_lacks_a_scale(comfyui, layer):
    needs(comfyui, "0.30.0")
    tensors, layers, _ = in_fp8(TRAINED)
    path = write(comfyui, ".safetensors", with_metadata(without(tensors, f"{layer}.weight_scale"), layers))
    assert_refused(comfyui, path.name, f"{layer}.weight_scale is missing")


def test_scales_that_comfyui_would_ignore(comfyui):
    assert_refused(comfyui, stored(comfyui, in_fp8(PLAIN)[0]), r"did not apply blocks\.0\.\S+weight_scale")


Q, NORM = "blocks.1.self_attn.q.weight", "blocks.2.norm3.bias"
BAD_WEIGHTS = {
    "a matrix": (lambda x: without(x, Q), f"{Q} is missing"),
    "a bias": (lambda x: without(x, "head.head.bias"), "head.head.bias is missing"),
    "a modulation": (lambda x: without(x, "blocks.0.modulation"), "blocks.0.modulation is missing"),
    "one that sizes the model": (lambda x: without(x, "blocks.0.ffn.0.weight"), "blocks.0.ffn.0.weight is missing"),
    "the mark of a Wan": (lambda x: without(x, "head.modulation"), "head.modulation is missing"),
    "the mark of i2v": (lambda x: x | {"img_emb.proj.0.weight": torch.ones(8)}, "img_emb.proj.0.bias is missing"),
    "an optional layer's": (lambda x: x | {"ref_conv.bias": torch.ones(128)}, "ref_conv.weight is missing"),
    "a part": (lambda x: without(x, "time_embedding"), "time_embedding.0.weight is missing, as well as"),
    "a block": (lambda x: without(x, "blocks.1."), r"blocks\.1\S* is missing"),
    "under a prefix": (lambda x: prefixed(without(x, NORM)), f"{NORM} is missing"),
    "a misshapen matrix": (lambda x: x | {Q: torch.ones(64, 128)}, rf"{Q} has shape \(64, 128\), .* \(128, 128\)"),
    "a misshapen norm": (lambda x: x | {NORM: torch.ones(3)}, rf"{NORM} has shape \(3\b"),
}


@pytest.mark.parametrize("layers", ["usual", "as on a card", "quantised"])
@pytest.mark.parametrize("fault", BAD_WEIGHTS)
def test_a_bad_weight_in_a_plain_model(comfyui, fault, layers):
    spoil, cause = BAD_WEIGHTS[fault]
    if layers != "usual":
        needs(comfyui, "0.30.0")
    if layers == "quantised":
        tensors, names, _ = in_fp8(PLAIN)
        name = write(comfyui, ".safetensors", with_metadata(spoil(tensors), names)).name
    else:
        name = stored(comfyui, spoil(PLAIN))
    on_a_card = layers == "as on a card"
    assert_refused(comfyui, name, cause, (lambda name: node("LoadAsOnACard", unet_name=name)) if on_a_card else ours)


def test_another_model_may_lack_a_whole_part_until_it_calls_it(comfyui):
    needs(comfyui, "0.30.0")
    tiny = node("TinyModel", family="ltx", seed=0, text=19, referring=False, subclass=False)
    weights = weights_of(comfyui, tiny)
    sizes = {"num_attention_heads": 1, "attention_head_dim": 64, "caption_channels": 32}

    def lacking(start):
        content = save(without(weights, start), {"config": json.dumps({"transformer": sizes})})
        return write(comfyui, ".safetensors", content).name

    assert_refused(comfyui, lacking("caption_projection.linear_2."), "caption_projection.linear_2.weight is missing")
    name = lacking("caption_projection.")
    assert weights_of(comfyui, ours(name)).keys() == weights.keys()
    nodes = sampling(ours(name)) | {"tiny": tiny}
    nodes[wan.SAMPLER]["inputs"] |= {"positive": ["tiny", 1], "negative": ["tiny", 1], "latent_image": ["tiny", 2]}
    with pytest.raises(RunError, match=rf"KSampler.*{name}: caption_projection.linear_1.\w+ is missing"):
        comfyui.run(nodes)


def with_header(change):
    content = save(PLAIN)
    length = int.from_bytes(content[:8], "little")
    header = json.dumps(change(json.loads(content[8 : 8 + length]))).encode()
    return len(header).to_bytes(8, "little") + header + content[8 + length :]


def zeroed(start, stop):
    content = save(PLAIN)
    start, stop = int(start * len(content)), int(stop * len(content))
    return content[:start] + bytes(stop - start) + content[stop:]


def test_zero_biases_branches_layers_and_rows_still_load(comfyui):
    is_zero = re.compile(r"bias|proj_l|self_attn\.o\.|cross_attn|head\.head").search
    weights = {key: torch.zeros_like(x) if is_zero(key) else x.clone() for key, x in TRAINED.items()}
    weights["time_projection.1.weight"][-100:] = 0
    loaded = weights_of(comfyui, ours(stored(comfyui, weights)))
    torch.testing.assert_close(loaded, weights, check_dtype=False, rtol=0.004, atol=1e-6)


NOT_WEIGHTS = {
    "empty": (b"", "it is empty"),
    "zeros": (bytes(4096), "starts with zeros"),
    "a page": (b"\xef\xbb\xbf\n<!DOCTYPE html><html><title>Sign in</title></html>", "web page"),
    "a pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
    "a message": (b'{"error":"Entry not found"}', "holds text"),
    "gguf": (b"GGUF\3\0\0\0" + bytes(64), "GGUF"),
    "noise": (bytes(range(255, 0, -1)), "damaged"),
}
BROKEN = {
    "trailing bytes": (".safetensors", lambda: save(PLAIN) + b"extra", "5 trailing bytes"),
    "cut in the header": (".safetensors", lambda: save(PLAIN)[:100], "truncated.* within its header"),
    "cut in a weight": (".safetensors", lambda: save(PLAIN)[:-9], r"truncated.* within [\w.]+\.weight"),
    "half zeros": (".safetensors", lambda: zeroed(0.5, 1), "zeros in place of weights"),
    "a hole": (".safetensors", lambda: zeroed(0.3, 0.6), "zeros in place of weights"),
    "zeros at the end": (".safetensors", lambda: zeroed(0.99, 1), "zeros in place of weights, from time_projection"),
    "a garbled header": (".safetensors", lambda: save(PLAIN).replace(b"{", b"\xff", 2), "header is damaged"),
    "a garbled entry": (".safetensors", lambda: with_header(lambda x: x | {Q: 3}), f"entry for {Q} is damaged"),
    "a wrong shape": (".safetensors", lambda: with_header(lambda x: x | {Q: x[Q] | {"shape": [3]}}), "shape"),
    "a renamed pth": (".safetensors", lambda: pickled(PLAIN), "rename it to .pth"),
    "a renamed safetensors": (".pth", lambda: save(PLAIN), "Rename it to .safetensors"),
    "a cut pth": (".pth", lambda: pickled(PLAIN)[:-999], "truncated"),
    "a list": (".pth", lambda: pickled([torch.ones(1)]), "holds a list"),
    "no tensors": (".pth", lambda: pickled({"epoch": 3}), "holds no weights"),
    "two models": (".pth", lambda: pickled({"high": PLAIN, "low": PLAIN}), r"several models \(high, low\)"),
    "a lora": (".safetensors", lambda: save({"a.lora_up.weight": torch.ones(1)}), "does not recognise"),
}


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
@pytest.mark.parametrize("kind", NOT_WEIGHTS)
def test_something_else_under_a_models_name(comfyui, kind, suffix):
    content, cause = NOT_WEIGHTS[kind]
    assert_refused(comfyui, write(comfyui, suffix, content).name, cause)


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_file(comfyui, kind):
    suffix, content, cause = BROKEN[kind]
    assert_refused(comfyui, write(comfyui, suffix, content()).name, cause)


def test_a_huge_header_is_refused_unread(comfyui):
    path = write(comfyui, ".safetensors", (1_500_000_000).to_bytes(8, "little") + save(PLAIN)[8:])
    os.truncate(path, 1_600_000_000)
    try:
        assert_refused(comfyui, path.name, "claims 1,500,000,000 bytes")
    finally:
        path.unlink()


def test_code_in_a_checkpoint_is_never_run(comfyui, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    store(comfyui, "code.pth", TRAINED | {"extra": MakesAFolder()})
    assert_refused(comfyui, "code.pth", r"mkdir.*never run")
    assert not (tmp_path / "made").exists()
