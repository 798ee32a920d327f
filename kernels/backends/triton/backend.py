"""The two Triton back ends. Triton is optional, so its kernels are imported only when one is to run."""

from __future__ import annotations

import torch

from ...call.operands import aligned_half_inputs, as_output_of, half_dtype, unshifted_lse
from ...call.spec import CallSpec, Inputs, needs_gradients
from ...cards import PV
from ..base import Backend, Executable, Limits, OneStep, Output, Plan, Toolchain
from ..eager.regroup import Regrouped
from .errors import launching

NAME = "triton"
MAX_SHORT_KEY_BLOCKS = 256
"""short_fwd.py ranks each key block against every other, which pays only for so many."""


class TritonBackend(Backend):
    """INT8 scores, with probabilities and values in the input's 16-bit type."""

    name = NAME
    limits = Limits()

    def unavailable(self, toolchain: Toolchain, pv: PV | None) -> str | None:
        return "Triton cannot be imported" if toolchain.triton is None else None

    def build(self, spec: CallSpec, plan: Plan) -> Executable:
        def attend(inputs: Inputs) -> Output:
            with launching(spec.device):
                from . import int8_launch

                out, lse = int8_launch.attend(spec, plan.layout, aligned_half_inputs(spec, inputs))
            out = as_output_of(inputs.q, out)
            if inputs.linear:
                out += inputs.linear.attend(*inputs[:3])
            return Output(out, unshifted_lse(lse, inputs.mask), NAME)

        executable = OneStep(attend, frozenset([(self.name, half_dtype(spec), spec.padded_head_dim)]))
        return Regrouped(spec, plan.layout, executable) if plan.layout.regroups else executable


class TritonTrainingBackend(TritonBackend):
    """SLA's formula in 16 bits, forward and backward."""

    name = "Triton training"
    limits = Limits(dtypes=(torch.float16, torch.bfloat16), head_dims=(32, 64, 128), gradients=True)

    def unavailable(self, toolchain: Toolchain, pv: PV | None) -> str | None:
        card = toolchain.card
        # They have never been timed on an AMD card, and their backward passes overflow a Radeon's registers.
        if card.sm is None or NAME not in card.architecture.kernels:
            return f"the training kernels need an NVIDIA card from Ampere on, not {card.name}"
        return super().unavailable(toolchain, pv)

    def build(self, spec: CallSpec, plan: Plan) -> Executable:
        with launching(spec.device):
            from . import autograd, short_launch

        is_short = plan.layout.keys.count <= MAX_SHORT_KEY_BLOCKS and not spec.keep
        short = short_launch.ShortForward(spec, plan.layout) if is_short else None

        def attend(inputs: Inputs) -> Output:
            assert inputs.linear
            if short and not needs_gradients(*inputs[:3], inputs.linear.weight, inputs.linear.bias):
                out = short.attend(inputs)
            else:
                out = autograd.attend(spec, plan.layout, inputs)
            return Output(out.to(spec.q.dtype), None, NAME)

        return OneStep(attend, frozenset([(self.name, spec.unquantised or spec.q.dtype, spec.q.shape[3])]))
