"""The sparsity that a slider at 0.8 reaches on models with references, at the sizes of their templates."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from attention_patch.kernels.call.validate import Options, validate
from attention_patch.kernels.planner.machine import BACKEND_VARIABLE, machine_of
from attention_patch.kernels.planner.plan import plan
from attention_patch.nodes.models.layouts import Inputs, layout_of


def model(name, **attributes):
    return type(name, (), attributes)()


def latent(*shape):
    return torch.empty(1, 16, *shape, device="meta")


def h3():
    """1344 x 768 for 124 frames, with as long a clip and its sound. The text encoder sees six pairs of its frames."""
    frame, audio = 42 * 24, 414
    tags = torch.tensor(([1] * 8 + [0] * frame) * 6 + [1] * 300)
    sizes = {"text": len(tags), "ref_audio": audio, "ref_img": 37 * frame, "audio": audio, "video": 37 * frame}
    bounds = [0, *itertools.accumulate(sizes.values())]
    segments = [(*span, kind) for span, kind in zip(itertools.pairwise(bounds), sizes, strict=True)]
    payload = {"layout": SimpleNamespace(segments=segments), "text_token_tags": tags}
    shapes = [(1, 24, 37, 48, 84), (1, 32, 2, audio // 2)]
    inputs = Inputs(model("MiniMaxH3Model", patch_size=(1, 2, 2)), shapes, len(tags), {"minimax_payload": payload})
    return inputs, bounds[-1]


def qwen_image_edit():
    """1024 x 1024, from one picture of that size."""
    qwen = model("QwenImageTransformer2DModel", patch_size=2)
    return Inputs(qwen, [(1, 16, 1, 128, 128)], 250, {"ref_latents": [latent(1, 128, 128)]}), 250 + 2 * 4096


def scail_2():
    """512 x 896 for 81 frames, with a reference picture, and poses at half the size."""
    scail = model("SCAIL2WanModel", patch_size=(1, 2, 2), ref_conv=None)
    conditions = {"reference_latent": latent(1, 112, 64), "pose_latents": latent(21, 56, 32)}
    return Inputs(scail, [(1, 16, 21, 112, 64)], 512, conditions), 22 * 1792 + 21 * 448


@pytest.mark.parametrize(("case", "least"), [(h3, 0.75), (qwen_image_edit, 0.75), (scail_2, 0.79)])
def test_sparse_references_reach_the_slider(monkeypatch, case, least):
    monkeypatch.setenv(BACKEND_VARIABLE, "reference")
    inputs, tokens = case()
    x = torch.empty(1, 24, tokens, 128, dtype=torch.bfloat16, device="meta")

    def reached(routes_references):
        spec, _ = validate(x, x, x, Options("sla", keep=layout_of(inputs).keep(tokens, routes_references)))
        return 1 - plan(spec, machine_of(torch.device("cpu"))).layout.exact_share

    assert reached(True) >= least and reached(False) < 0.5


def test_h3_keeps_its_words_and_both_sounds():
    inputs, tokens = h3()
    keep = layout_of(inputs).keep(tokens, routes_references=True)
    stamps = tuple((1016 * pair, 1016 * pair + 8) for pair in range(6))
    assert keep == (*stamps, (6096, inputs.text + 414), (tokens - 37_296 - 414, tokens - 37_296))
