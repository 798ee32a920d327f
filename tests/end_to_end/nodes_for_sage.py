"""Nodes that use `sageattention` as other packs do: they import it as they load, whichever pack loads first."""

import importlib.metadata
import sys

import torch
from sageattention import sageattn, sageattn_qk_int8_pv_fp8_cuda

import nodes


class PatchWithSage:
    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model):
        def override(_, q, k, v, heads, mask=None, **__):
            dtype = v.dtype
            q, k, v = (x.unflatten(2, (heads, -1)).half() for x in (q, k, v))
            out = sageattn_qk_int8_pv_fp8_cuda(q, k, v, tensor_layout="NHD", attn_mask=mask, pv_accum_dtype="fp32+fp16")
            return out.view(*out.shape[:2], -1).to(dtype)

        clone = model.clone()
        clone.model_options["transformer_options"]["optimized_attention_override"] = override
        return (clone,)


class LastRunOfTheNodesLibrary:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "describe", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",)}}

    def describe(self, samples):
        pack = sys.modules[nodes.NODE_CLASS_MAPPINGS["AttentionPatch"].__module__.rpartition(".nodes.")[0]]
        facts = [pack.last_run().kernel, pack.sageattn is sageattn, importlib.metadata.version("sageattention")]
        return {"ui": {"facts": facts}}


class TakesWhatItFinds:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "attend", True

    @classmethod
    def INPUT_TYPES(cls):
        return {}

    def attend(self):
        q, k, v = torch.randn(3, 1, 2, 128, 64, generator=torch.Generator().manual_seed(0))
        exact = (q.double() @ k.double().mT / 8).softmax(-1) @ v.double()
        if torch.cuda.is_available():
            q, k, v = q.cuda(), k.cuda(), v.cuda()
        return {"ui": {"error": [float((sageattn(q, k, v).cpu() - exact).norm() / exact.norm())]}}


class ShowMessage:
    RETURN_TYPES, FUNCTION = (), "show"

    @classmethod
    def INPUT_TYPES(cls):
        choices = ["sdpa", "sageattn_2", "sage.safetensors", "low usage"]
        return {"optional": {"text": ("STRING",), "choice": (choices,), "use_sage": ("BOOLEAN",)}}


NODES = (PatchWithSage, LastRunOfTheNodesLibrary, TakesWhatItFinds, ShowMessage)
NODE_CLASS_MAPPINGS = {node.__name__: node for node in NODES}
