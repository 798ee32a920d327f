import hashlib
import json
import os
import sys
from collections import Counter, defaultdict

import pytest
import torch

from tools.checkout import ROOT, import_as_attention_patch

import_as_attention_patch()
pytest.register_assert_rewrite("support")

from support import HAS_HOPPER, KERNELS  # noqa: E402

from attention_patch.kernels import dispatch  # noqa: E402
from attention_patch.kernels.cards import PV  # noqa: E402
from attention_patch.kernels.planner import machine  # noqa: E402
from attention_patch.standin import finder  # noqa: E402

RECORD = ROOT / "tests" / "on_change.json"
"""What each `on_change` test last passed with. It is committed, so that a fresh clone gains from it too."""
SLOW_MODULES = (
    "test_loud_tokens",
    "test_masks",
    "test_query_masks",
    "test_value_outliers",
    "test_wide_heads",
    "test_quantised",
    "test_regroup",
    "test_sparse",
    "test_sparse_quality",
    "test_units",
    "test_measured_error",
    "test_failures",
    "test_modules",
)
"""Of the reference's arithmetics, --fast runs these on FP8 alone."""


def pytest_configure(config):
    config.addinivalue_line("markers", "on_change(tool, files, values): runs only if these differ from its last pass")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        # Skipping these thousands would be slow: xdist's time grows with the square of the number of tests.
        items[:] = [item for item in items if not (kernel_of(item) and item.get_closest_marker("gpu"))]
    for item in items:
        kernel = kernel_of(item)
        if item.path.stem in SLOW_MODULES and kernel and kernel.backend == "reference" and kernel.pv is not PV.FP8:
            item.add_marker(pytest.mark.slow)
    leave_out_the_unchanged(items)


def kernel_of(item):
    return item.callspec.params.get("kernel") if hasattr(item, "callspec") else None


def leave_out_the_unchanged(items):
    # Each version of a tool has its own entry, so that people with different ones do not undo each other's.
    cases_by_entry = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("on_change"):
            cases_by_entry[f"{item.path.name}::{item.originalname} with {mark.args[0]}"].append(item)
    recorded = json.loads(RECORD.read_bytes())
    for entry, cases in cases_by_entry.items():
        digest = digest_of(cases, **cases[0].get_closest_marker("on_change").kwargs)
        for item in cases:
            # Unlike a mark's arguments, a property reaches the main process from a worker.
            item.user_properties.append(("on_change", (entry, digest, len(cases))))
            if recorded.get(entry) == digest:
                item.add_marker(pytest.mark.every_variant)


def digest_of(cases, files, values=()):
    texts = [cases[0].path.read_text("utf-8")]
    for pattern in files:
        paths = sorted(ROOT.glob(pattern), key=lambda path: path.as_posix())
        assert paths, f"{pattern} matches no file"
        texts += [path.read_text("utf-8") for path in paths]
    return hashlib.sha256(repr((sorted(item.name for item in cases), texts, values)).encode()).hexdigest()[:16]


def pytest_terminal_summary(terminalreporter, config):
    """Records each `on_change` test of which every case has passed."""
    properties = (dict(report.user_properties) for report in terminalreporter.stats.get("passed", ()))
    counts = Counter(found["on_change"] for found in properties if "on_change" in found)
    passed = {entry: digest for (entry, digest, cases), count in counts.items() if count == cases}
    recorded = json.loads(RECORD.read_bytes())
    # Naming a case collects it alone, and it would count as all of them.
    if recorded | passed != recorded and not any("[" in argument for argument in config.args):
        RECORD.write_text(json.dumps(recorded | passed, indent=2, sort_keys=True) + "\n")
        terminalreporter.write_line(f"Commit {RECORD.relative_to(ROOT)}, or CI will repeat the long tests that passed.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("hopper") and not HAS_HOPPER:
        pytest.skip("needs a Hopper card")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTENTION_PATCH_CACHE", str(shared_by_workers / "kernels"))
        # Workers share a card, so what runs follows the table. tests/library/test_tuning.py turns this on again.
        patch.setenv("ATTENTION_PATCH_TIMING", "0")
        yield


@pytest.fixture(autouse=True)
def seeded_and_unforced(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delenv("ATTENTION_PATCH_BACKEND", raising=False)
    machine.disabled_kernels.clear()
    dispatch.forget_kernels()


@pytest.fixture(params=[kernel.param() for kernel in KERNELS])
def kernel(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def no_sageattention(monkeypatch):
    """A Python without SageAttention's packages. Whatever the test imports under their names is forgotten."""

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in finder.VERSIONS]:
            del sys.modules[name]

    if any(map(finder.real_location, finder.VERSIONS)):
        pytest.skip("a real one is installed")
    monkeypatch.delenv(finder.SWITCH, raising=False)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr("attention_patch.kernels.asked.Asked.always", False)
    forget()
    yield
    forget()
