"""Stands for the hook of the newest ComfyUI, as its source reads, and for a model on it. No ComfyUI is imported."""

import contextlib
import functools
import operator
from types import SimpleNamespace

import torch

from attention_patch.nodes import host_patches
from attention_patch.nodes.hook.hooked_pass import HookedPass, catching_stray_calls
from attention_patch.nodes.hook.host import SLOT
from attention_patch.nodes.hook.override import Override
from attention_patch.nodes.models.layouts import Layout
from attention_patch.nodes.models.locator import Locator
from attention_patch.runtime.settings import Settings

HEADS, TOKENS = 2, 640
LINEAR_SIGMAS = SimpleNamespace(percent_to_sigma=functools.partial(operator.sub, 1))
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


class Container:
    """Holds the only reference to a tensor until it is taken."""

    def __init__(self, tensor):
        self.held = [tensor]

    def peek(self):
        return self.held[0]

    def take(self):
        return self.held.pop()


def wrap_attn(func):
    """The hook comes first, then the layer's own choice, then `func`. Each gets containers only if it asks for them."""

    @functools.wraps(func)
    def wrapper(q, k, v, *others, **keywords):
        preferred_attention = keywords.pop("preferred_attention", None)
        is_first = "_inside_attn_wrapper" not in keywords
        keywords["_inside_attn_wrapper"] = True
        hook = keywords.get("transformer_options", {}).get(SLOT) if is_first else None
        if is_first and hook is None and preferred_attention is not None and preferred_attention.function is not None:
            return preferred_attention.function(q, k, v, *others, **keywords)
        if isinstance(q, Container):
            takes_containers = getattr(wrapper if hook is None else hook, "container_function", None)
            if takes_containers is not None:
                return takes_containers(q, k, v, *others, **keywords)
            q, k, v = q.take(), k.take(), v.take()
        if hook is None:
            return func(q, k, v, *others, **keywords)
        return hook(func, q, k, v, *others, **keywords)

    return wrapper


def sdpa(q, k, v, heads, mask=None, skip_reshape=False, skip_output_reshape=False, scale=None, factor=1, **_):
    """`factor` shows in the result which function ran."""
    if not skip_reshape:
        q, k, v = (x.unflatten(2, (-1, q.shape[2] // heads)).transpose(1, 2) for x in (q, k, v))
    out = factor * torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


optimized_attention = wrap_attn(sdpa)
tripled = functools.partial(wrap_attn(sdpa), factor=3)


class Block(torch.nn.Module):
    def __init__(self, choice=None, containers=False, passes_options=True):
        super().__init__()
        self.choice, self.containers, self.passes_options = SimpleNamespace(function=choice), containers, passes_options

    def forward(self, x, options):
        qkv = [Container(y) if self.containers else y for y in (x * 2, x.flip(1), x + 1)]
        keywords = {"transformer_options": options} if self.passes_options else {}
        return optimized_attention(*qkv, HEADS, preferred_attention=self.choice, **keywords) + x


class Model(torch.nn.Module):
    def __init__(self, blocks=3, **block):
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block(**block) for _ in range(blocks))

    def forward(self, x, options):
        for index, block in enumerate(self.blocks):
            options["block_index"] = index
            x = block(x, options)
        return x


def patch(mode="sla", earlier=None, dense_blocks=()):
    """With no bound, under which random tokens would skip nothing."""
    settings = Settings(mode, 0.75, max_error=0, sparse_start=0.2, dense_blocks=dense_blocks)
    return Override(settings, LINEAR_SIGMAS, DEVICE, earlier)


def tokens():
    return torch.randn(1, TOKENS, HEADS * 64, dtype=torch.bfloat16)


@contextlib.contextmanager
def patched_pass(model, override, sigma=0.5, orders=None):
    """Yields the `transformer_options`."""
    options = {SLOT: override, "sigmas": torch.tensor([sigma])}
    model_pass = HookedPass(override, override.step(options), options, Locator(Layout(TOKENS), len(model.blocks)))
    model_pass.orders = orders
    with host_patches.around_attention(catching_stray_calls), model_pass.following(model, model.blocks):
        yield options
