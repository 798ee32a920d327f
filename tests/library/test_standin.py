"""When `import sageattention` gives the stand-in, and what it then holds."""

import importlib
import importlib.metadata
import importlib.util
import logging
import os
import runpy
import subprocess
import sys
import textwrap

import pytest
import torch
from support import MAX_ERROR, normal

import attention_patch
from attention_patch.cli.install import install
from attention_patch.kernels.asked import Asked
from attention_patch.kernels.testing import fp64
from attention_patch.standin import finder, packages
from tools.checkout import ROOT

pytestmark = pytest.mark.usefixtures("no_sageattention")


def start():
    return finder.register("attention_patch", str(ROOT))


def install_real(site, source="sageattn = 'real'", version="1.0.6", name="sageattention"):
    if source is not None:
        (site / name).mkdir()
        (site / name / "__init__.py").write_text(source)
    if version:
        (site / f"{name}-{version}.dist-info").mkdir()
        (site / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    importlib.invalidate_caches()


def versions():
    return [found.version for found in importlib.metadata.distributions(name="sageattention")]


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The last folder that Python searches."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    return tmp_path


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("sageattention", "sageattn"),
        ("sageattention.core", "sageattn_varlen"),
        ("sageattn3", "sageattn3_blackwell"),
        ("sparse_sageattn", "sparse_sageattn"),
        ("sparse_sageattn.core", "sparse_sageattn"),
        ("spas_sage_attn", "block_sparse_sage2_attn_cuda"),
        ("spas_sage_attn.core", "block_sparse_sage2_attn_cuda"),
    ],
)
def test_the_names_that_packs_import(module, name):
    start()
    assert importlib.util.find_spec(module)
    function = getattr(importlib.import_module(module), name)
    assert function.__module__.startswith("attention_patch.kernels.") and function.__name__ == name


def test_metadata_is_there_before_the_import_but_hidden_from_pip():
    start()
    assert importlib.metadata.version("SageAttention") == "2.2.0" and "sageattention" not in sys.modules
    assert importlib.metadata.packages_distributions()["sageattention"] == ["sageattention"]
    assert not [
        found for folder in sys.path for found in importlib.metadata.distributions(name="sageattention", path=[folder])
    ]
    assert importlib.import_module("sageattention").__version__ == "2.2.0"


def test_two_copies_make_one_stand_in_and_one_line(caplog):
    start()
    last = start()
    with caplog.at_level(logging.INFO):
        modules = [importlib.import_module(name) for name in finder.VERSIONS]
    assert all(module.__loader__ is last for module in modules) and versions() == ["2.2.0"]
    assert len(caplog.messages) == 1 and "ATTENTION_PATCH_SAGEATTENTION=0" in caplog.messages[0]


def test_the_switch_leaves_no_trace(monkeypatch):
    monkeypatch.setenv("ATTENTION_PATCH_SAGEATTENTION", "0")
    start()
    assert not any(map(importlib.util.find_spec, finder.VERSIONS)) and not versions()


@pytest.mark.parametrize("version", ["1.0.6", None])
def test_a_real_package_wins_even_if_it_comes_later(site, version):
    start()
    assert importlib.util.find_spec("sageattention").loader.is_attention_patch
    install_real(site, version=version)
    assert versions() == ([version] if version else [])
    assert importlib.import_module("sageattention").sageattn == "real"
    assert importlib.util.find_spec("sageattention.core") is None
    assert finder.is_stand_in(importlib.import_module("spas_sage_attn"))


@pytest.mark.parametrize(("source", "cause"), [("raise ImportError('DLL load failed')", "DLL"), (None, "No module")])
def test_a_broken_installation_fails_in_its_own_words(site, source, cause):
    install_real(site, source)
    start()
    with pytest.raises(ImportError, match=cause):
        importlib.import_module("sageattention")
    assert versions() == ["1.0.6"]


@pytest.mark.parametrize(("first", "second"), [("sageattn3", "sageattention"), ("spas_sage_attn", "sparse_sageattn")])
def test_a_pack_still_reaches_a_real_package_that_is_its_second_choice(site, first, second):
    install_real(site, name=second)
    start()
    assert importlib.util.find_spec(first) is None


def test_an_empty_folder_is_no_installation(site):
    (site / "sageattention" / "__pycache__").mkdir(parents=True)
    start()
    assert importlib.import_module("sageattention").sageattn is attention_patch.sageattn


def test_a_later_finder_may_hold_the_real_package_or_ask_all_the_others(tmp_path):
    class Editable:
        def find_spec(self, name, path, target=None):
            if name == "sageattention":
                return importlib.util.spec_from_file_location(name, tmp_path / name / "__init__.py")
            specs = (other.find_spec(name, path) for other in sys.meta_path if other is not self)
            return next(filter(None, specs), None)

    install_real(tmp_path)
    start()
    sys.meta_path.append(Editable())
    assert importlib.import_module("sageattention").sageattn == "real"
    assert finder.is_stand_in(importlib.import_module("sparse_sageattn"))


def test_replacing_a_real_package_replaces_its_version_too(site, monkeypatch):
    monkeypatch.setenv("ATTENTION_PATCH_SAGEATTENTION", "0")
    install_real(site)
    importlib.import_module("sageattention")
    attention_patch.replace_sageattention()
    assert importlib.import_module("sageattention").sageattn is attention_patch.sageattn
    assert importlib.metadata.version("sageattention") == "2.2.0"


def test_a_library_that_cannot_load_is_an_import_error(tmp_path):
    (tmp_path / "__init__.py").write_text("raise AttributeError('torch is too old')")
    finder.register(str(tmp_path).replace(".", "_x_"), str(tmp_path))
    with pytest.raises(ImportError, match=r"Attention Patch cannot stand in.*torch is too old"):
        importlib.import_module("sageattention")


@pytest.mark.parametrize(
    "statement",
    [
        "import sageattention; sageattention.core.sm89_compile.qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf()",
        "from sageattention.triton.quant_per_block import per_block_int8",
        "from sageattention import triton",
        "from sageattention.quant import sub_mean",
        "from spas_sage_attn.autotune import SparseAttentionMeansim",
        "import spas_sage_attn._qattn",
    ],
)
def test_a_part_that_we_lack_says_what_to_use(statement):
    start()
    with pytest.raises((ModuleNotFoundError, AttributeError), match=r"use the Attention Patch node.* instead"):
        exec(statement, {})


def test_probing_for_other_parts_finds_none():
    start()
    core = importlib.import_module("sageattention.core")
    assert getattr(core, "_qattn_sm89", None) is None and importlib.util.find_spec("sageattention.unheard") is None
    assert not hasattr(core, "per_channel_fp8")
    with pytest.raises(ModuleNotFoundError):
        importlib.util.find_spec("spas_sage_attn.utils")
    assert len(core.get_cuda_arch_versions()) == torch.cuda.device_count()
    # No real package has this name. A FlashVSR pack that found it would apply a mask, and give another video.
    assert importlib.util.find_spec("sageattn") is None


def test_the_script_in_a_clone_gives_functions_that_compile(tmp_path, monkeypatch):
    (custom_nodes := tmp_path / "Comfy UI 0.3" / "custom_nodes").mkdir(parents=True)
    clone = install(custom_nodes)
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")
    runpy.run_path(str(clone / "prestartup_script.py"))
    import sageattention
    from sparse_sageattn import sparse_sageattn

    def both(q, k, v, blocks):
        return sageattention.sageattn(q, k, v, smooth_k=False), sparse_sageattn(q, k, v, blocks)

    q, k, v = normal(1, 2, 128, 128, 64)
    whole, half = torch.compile(both, fullgraph=True, backend="aot_eager")(q, k, v, torch.tensor([[0, 1]]))
    assert sys.modules[str(clone).replace(".", "_x_")].last_run().backend == "reference"
    assert fp64.error(whole, fp64.attention(q, k, v)) <= MAX_ERROR
    assert fp64.error(half, fp64.attention(q, k[:, :, 64:], v[:, :, 64:])) <= MAX_ERROR


def every_function():
    functions = {name: x for module in packages.MODULES.values() for name, x in module.items()}
    return {name: x for name, x in functions.items() if name != "get_cuda_arch_versions"}


@pytest.mark.parametrize("name", every_function())
def test_what_can_be_found_works_and_is_exact_unless_asked_for(name, monkeypatch):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")
    q, k, v = normal(1, 2, 128, 128, 64, torch.float32)
    arguments, exact = (q, k, v), fp64.attention(q, k, v)
    if name == "sageattn_varlen":
        arguments = (*(x[0].transpose(0, 1) for x in arguments), *torch.tensor([[0, 128]] * 2), 128, 128)
        exact = exact[0].transpose(0, 1)
    monkeypatch.setattr(Asked, "by_host", lambda: False)
    assert fp64.error(every_function()[name](*arguments), exact) < 1e-5
    monkeypatch.setattr(Asked, "by_host", lambda: True)
    assert 1e-3 < fp64.error(every_function()[name](*arguments), exact) <= MAX_ERROR


def test_a_compiled_graph_follows_each_answer_until_the_program_itself_asks(monkeypatch):
    monkeypatch.setenv("ATTENTION_PATCH_BACKEND", "reference")
    answers, modes = [True, False, False], []
    monkeypatch.setattr(Asked, "by_host", answers.pop)
    attend = torch.compile(attention_patch.sageattn, fullgraph=True, backend="aot_eager")
    for replaces in (False, False, False, True):
        if replaces:
            attention_patch.replace_sageattention()
        attend(*normal(1, 1, 128, 128, 64))
        modes.append(attention_patch.last_run().mode)
    assert modes == ["dense", "dense", "sage2", "sage2"]


def python(source):
    environment = os.environ | {"ATTENTION_PATCH_BACKEND": "reference", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_start_up_imports_no_torch():
    printed = python("""
        import importlib.metadata, importlib.util, runpy, os, sys
        runpy.run_path(os.path.abspath("prestartup_script.py"))
        importlib.util.find_spec("sageattention"), importlib.metadata.version("sageattention")
        print({"torch", "numpy"} & set(sys.modules))
    """)
    assert printed == "set()"


@pytest.mark.slow
@pytest.mark.parametrize("first", ["pass", "import diffusers.models.attention_dispatch"], ids=["before", "after"])
def test_diffusers_takes_it_before_or_after_its_own_import(first):
    printed = python(f"""
        from tools.checkout import import_as_attention_patch
        import_as_attention_patch()
        import sys
        sys.path.remove("")  # Our kernels/ would hide the package of that name that transformers imports.
        {first}
        import attention_patch, torch
        attention_patch.replace_sageattention()
        from diffusers import WanTransformer3DModel
        model = WanTransformer3DModel(num_attention_heads=2, attention_head_dim=64, ffn_dim=8, num_layers=1, text_dim=8)
        inputs = torch.randn(1, 16, 2, 16, 16), torch.tensor([500]), torch.randn(1, 7, 8)
        with torch.no_grad():
            exact = model(*inputs).sample
            model.set_attention_backend("sage")
            error = (model(*inputs).sample - exact).norm() / exact.norm()
        print(attention_patch.last_run().kernel, 0 < error.item() < 0.02)
    """)
    assert printed == "sage2 on reference True"
