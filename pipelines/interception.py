"""Takes the calls of torch's SDPA that one module makes. Nothing global changes, so others are left alone."""

from __future__ import annotations

import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode

from ..kernels.call.spec import new_output
from ..kernels.custom_ops import NAMESPACE
from ..kernels.planner.plan import Refusal
from ..kernels.torch_sdpa import Folded, SdpaMode, fold, torch_sdpa

Attend = Callable[[Folded | Refusal, Callable[[], Tensor]], Tensor]
"""Takes a call, or why no kernel can take it, and a function that gives torch's own result."""

_sites: weakref.WeakValueDictionary[int, Site] = weakref.WeakValueDictionary()
_numbers = itertools.count()
# A CUDA graph would replay one step's sparsity at every step. Before this tag, an input on the CPU ruled graphs out.
_TAGS: dict[str, Any] = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


class Site:
    """A module whose calls go to `attend`."""

    def __init__(self, module: Module, attend: Attend) -> None:
        self.attend = attend
        number = next(_numbers)
        _sites[number] = self
        self.number = torch.tensor([number], device="cpu")
        """A tensor is an input of a compiled graph, so all blocks share one graph. An int would be a constant of it."""
        self._module = module
        self._wrap()

    def repair(self) -> None:
        """Other libraries wrap `forward` too, and take theirs off by putting back what they found."""
        outermost = getattr(self._module, self._forward_name())
        if inspect.unwrap(outermost, stop=lambda layer: layer is self._forward) is not self._forward:
            self._link.site = None
            self._wrap()

    def remove(self) -> None:
        """Under another library's wrapper, ours stays and does nothing."""
        self._link.site = None
        name, inner = self._forward_name(), self._link.inner
        if vars(self._module).get(name) is not self._forward:
            return
        if name == "forward" and getattr(inner, "__func__", None) is type(self._module).forward:
            del self._module.forward
        else:
            setattr(self._module, name, inner)

    def _wrap(self) -> None:
        @functools.wraps(type(self._module).forward)
        def forward(link: _Link, /, *args: Any, **kwargs: Any) -> Any:
            return link.forward(*args, **kwargs)

        self._link = _Link(self, getattr(self._module, self._forward_name()))
        # torch.compile tells methods apart by their code alone. A partial or an object would cost a graph per block.
        self._forward = types.MethodType(forward, self._link)
        setattr(self._module, self._forward_name(), self._forward)

    def _forward_name(self) -> str:
        """accelerate takes its offload hook off after every generation, so ours goes under it."""
        return "_old_forward" if "_old_forward" in vars(self._module) else "forward"


class _Link:
    """Ties a module's own `forward` to its site, until it is cut. In a copy or a pickle of the model it is cut."""

    def __init__(self, site: Site | None, inner: Callable[..., Any]) -> None:
        self.site, self.inner = site, inner

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.site is None:
            return self.inner(*args, **kwargs)
        if not (others := _take_other_modes()):
            with _Redirect(self.site):
                return self.inner(*args, **kwargs)
        # Ours goes under them, because it ends each call that it takes. diffusers' layer skipping is one.
        for mode in (_Redirect(self.site), *others):
            _push_mode(mode)
        try:
            return self.inner(*args, **kwargs)
        finally:
            for _ in range(len(others) + 1):
                _pop_mode()
            for mode in others:
                _push_mode(mode)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, (None, self.inner)


def _take_other_modes() -> list[Any]:
    """Those above any of ours, from the lowest up."""
    others: list[Any] = []
    for mode in reversed(_get_current_function_mode_stack()):
        if isinstance(mode, SdpaMode):
            break
        others.insert(0, _pop_mode())
    return others


class _Redirect(SdpaMode):
    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten and torch.compiler.is_compiling():
            # The Dynamo of torch 2.11 cannot follow this method to its base class.
            func = torch.unflatten
        if func is not torch_sdpa:
            return func(*args, **kwargs)
        call = fold(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return self.site.attend(call, lambda: torch_sdpa(*args, **kwargs))
        if isinstance(call, Refusal):
            return torch_sdpa(*args, **kwargs)
        return call.unfold(_attend(self.site.number, call.q, call.k, call.v, call.mask, call.causal, call.scale))


@torch.library.custom_op(
    f"{NAMESPACE}::attend_in_module",
    mutates_args=(),
    schema="(Tensor site, Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float? scale) -> Tensor",
    **_TAGS,
)
def _attend(
    site: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    """The compiler does not look inside, so the step, the settings and the report cost no recompilation."""

    def on_torch() -> Tensor:
        out = torch_sdpa(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
        return new_output(q, v).copy_(out)

    return _sites[int(site)].attend(Folded(q, k, v, mask, causal, scale, (*q.shape[:3], v.shape[3])), on_torch)


@_attend.register_fake
def _(site: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return new_output(q, v)
