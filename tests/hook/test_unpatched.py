"""The timing of ComfyUI's own attention, from which the speed-up comes."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import Kernel

from attention_patch import attention, last_run
from attention_patch.kernels.cards import PV
from attention_patch.nodes.hook.override import Override
from attention_patch.runtime.report import unpatched
from attention_patch.runtime.settings import Settings

SIGMAS = SimpleNamespace(percent_to_sigma=lambda share: 1 - share)


@pytest.fixture(params=[Kernel(backend, PV.FP8).param() for backend in ("reference", "wgmma")])
def kernel(request, monkeypatch):
    monkeypatch.setattr(unpatched, "_timings", {})
    with request.param.alone():
        yield request.param


@pytest.fixture
def inputs(kernel, monkeypatch):
    """On a device whose times count, as they do on a card with no forced back end."""
    monkeypatch.setattr(unpatched, "is_timed", lambda *_: True)
    return kernel.normal(1, 2, 150, 300, 64)


def sample(host, inputs, measures=True, **keywords):
    override = Override(Settings("sage2"), SIGMAS, inputs[0].device)
    override.run.measures_speed_up = measures
    outs = [override(host, *inputs, 2, skip_reshape=True, **keywords) for _ in range(4)]
    return outs, override.run.stats


def test_the_host_gets_the_real_call_and_changes_nothing(kernel, inputs):
    host = mock.Mock(side_effect=lambda q, k, v, *_, **__: attention(q, k, v, mode="dense"))
    wanted, stats = sample(host, inputs, measures=False, scale=0.07)
    assert not host.called and stats.speed_up() is None
    before = last_run()

    outs, stats = sample(host, inputs, scale=0.07)
    assert host.call_count == unpatched.RUNS and host.call_args.kwargs["scale"] == 0.07
    assert all(given is own for given, own in zip(host.call_args.args, inputs, strict=False))
    assert all(map(torch.equal, outs, wanted)) and last_run() == before
    assert stats.calls == {(f"sage2 on {kernel.backend}", None): 4} and stats.speed_up() > 0


def test_a_timing_serves_its_shape_for_a_while(inputs, monkeypatch):
    host, clock = mock.Mock(), mock.Mock(return_value=0)
    monkeypatch.setattr(unpatched, "time", SimpleNamespace(monotonic=clock))
    sample(host, inputs)
    _, stats = sample(host, inputs)
    assert host.call_count == unpatched.RUNS and stats.speed_up() is not None
    sample(host, [x[:, :, :140] for x in inputs])
    assert host.call_count == 2 * unpatched.RUNS
    clock.return_value = unpatched.SECONDS_BELIEVED + 1
    sample(host, inputs)
    assert host.call_count == 3 * unpatched.RUNS
    another_models = mock.Mock(__name__="attention_kitchen")
    _, stats = sample(another_models, inputs)
    assert another_models.call_count == unpatched.RUNS and stats.baseline_names() == {"attention_kitchen"}


def test_a_host_that_runs_out_of_memory_costs_only_the_figure(kernel, inputs):
    host = mock.Mock(side_effect=torch.cuda.OutOfMemoryError("CUDA out of memory"))
    _, stats = sample(host, inputs)
    assert host.call_count == 1 and stats.speed_up() is None
    assert stats.calls == {(f"sage2 on {kernel.backend}", None): 4}


def test_a_declined_call_is_not_repeated(inputs):
    host = mock.Mock()
    _, stats = sample(host, [x.double() for x in inputs])
    assert host.call_count == 4 and stats.speed_up() is None


def test_a_forced_back_end_gives_no_speed_up(kernel):
    host = mock.Mock()
    _, stats = sample(host, kernel.normal(1, 2, 150, 300, 64))
    assert not host.called and stats.speed_up() is None
