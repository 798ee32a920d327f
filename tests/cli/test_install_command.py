"""`attention-patch install`: where it copies the pack, and what it leaves alone."""

import os
import shutil
import subprocess
import venv

import pytest

from attention_patch.cli.install import FOLDER_NAME, install
from attention_patch.cli.installed_copy import EARLIER_MANIFEST, HASHES, MANIFEST
from attention_patch.cli.main import main
from tools.checkout import ROOT


def test_the_requirements_cannot_replace_torch():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    assert [line for line in lines if "torch" in line and not line.startswith("#")] == ["torch"]


@pytest.mark.parametrize("given", ["", "ComfyUI", "ComfyUI/custom_nodes"])
def test_the_folders_that_people_give(tmp_path, given):
    (tmp_path / "ComfyUI" / "custom_nodes").mkdir(parents=True)
    assert main(["install", str(tmp_path / given)]) == 0
    assert (tmp_path / "ComfyUI" / "custom_nodes" / FOLDER_NAME / "nodes" / "patch.py").is_file()


def test_an_update_removes_its_own_old_files_and_no_others(tmp_path):
    target = tmp_path / "custom_nodes" / FOLDER_NAME
    (target / "web").mkdir(parents=True)
    for name in ("web/old.js", "web/mine.js", "../outside.py"):
        (target / name).write_text("text")
    (target / MANIFEST).write_text("web/old.js\n../outside.py\n")
    assert main(["install", str(tmp_path)]) == 0
    assert [(target / name).exists() for name in ("web/old.js", "web/mine.js", "../outside.py")] == [False, True, True]


@pytest.fixture
def update(tmp_path, monkeypatch):
    """Installs a small pack that holds these files, and returns the copy's folder."""
    (tmp_path / "custom_nodes").mkdir()
    pack = tmp_path / "pack"
    monkeypatch.setattr("attention_patch.cli.install.PACK", pack)

    def update(files):
        shutil.rmtree(pack, ignore_errors=True)
        for name, text in files.items():
            (pack / name).parent.mkdir(parents=True, exist_ok=True)
            (pack / name).write_text(text)
        assert main(["install", str(tmp_path)]) == 0
        return tmp_path / "custom_nodes" / FOLDER_NAME

    return update


def texts(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_an_update_keeps_what_the_user_edited_and_nothing_else(update, capsys):
    target = update({f"workflows/{name}": "1" for name in ("edited.json", "dropped.json", "plain.json", "old.json")})
    for name in ("edited.json", "dropped.json", "new.jpg"):
        (target / "workflows" / name).write_text("mine")
    newer = dict.fromkeys(("edited.json", "plain.json", "new.jpg"), "2")
    update({f"workflows/{name}": text for name, text in newer.items()})
    assert texts(target / "workflows") == newer
    assert f"{target / 'backups' / '1'}: workflows/dropped.json, workflows/edited.json" in capsys.readouterr().err

    (target / "workflows" / "edited.json").write_text("mine again")
    update({"workflows/edited.json": "3"})
    first = {f"1/workflows/{name}": "mine" for name in ("edited.json", "dropped.json", "new.jpg")}
    assert texts(target / "backups") == first | {"2/workflows/edited.json": "mine again"}


def test_a_copy_of_the_release_has_no_hashes_so_all_that_differs_is_kept(update, capsys):
    names = [f"nodes/{number}.py" for number in range(12)]
    target = update(dict.fromkeys([*names, "web/same.js"], "1"))
    (target / HASHES).unlink()
    (target / MANIFEST).rename(target / EARLIER_MANIFEST)
    update(dict.fromkeys(names, "2") | {"web/same.js": "1"})
    assert texts(target / "backups" / "1") == dict.fromkeys(names, "1") and "and 2 more" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("link", "points_to"),
    [
        ("workflows/a.json", "a.json"),
        ("workflows/a.json", "none.json"),
        ("workflows/b.json", "b.json"),
        ("workflows", ""),
    ],
)
def test_an_update_never_writes_or_deletes_through_a_link(update, tmp_path, link, points_to):
    target = update({"workflows/a.json": "1", "workflows/b.json": "1"})
    own = shutil.copytree(target / "workflows", tmp_path / "own")
    (target / link).rename(tmp_path / "away")
    (target / link).symlink_to(os.path.relpath(own / points_to, (target / link).parent))
    update({"workflows/a.json": "2"})
    assert texts(own) == {"a.json": "1", "b.json": "1"} and texts(target / "workflows") == {"a.json": "2"}
    assert (target / "backups" / "1" / link).resolve() == own / points_to


def test_a_copy_that_the_manager_made_is_updated(update, tmp_path):
    (target := tmp_path / "custom_nodes" / FOLDER_NAME).mkdir()
    for name, text in {"old.py": "1", "pyproject.toml": "1", ".tracking": "web/\nold.py\npyproject.toml"}.items():
        (target / name).write_text(text)
    update({"new.py": "2", "pyproject.toml": "2"})
    assert texts(target).items() >= {"pyproject.toml": "2", ".tracking": "new.py\npyproject.toml\n"}.items()
    assert texts(target / "backups" / "1") == {"old.py": "1", "pyproject.toml": "1"}


@pytest.mark.parametrize("marks", [[], [".git", MANIFEST]])
def test_a_clone_is_never_overwritten(tmp_path, capsys, marks):
    (clone := tmp_path / "custom_nodes" / FOLDER_NAME).mkdir(parents=True)
    for name in ("__init__.py", *marks):
        (clone / name).write_text("mine")
    assert main(["install", str(tmp_path)]) == 1
    assert str(clone) in capsys.readouterr().err and (clone / "__init__.py").read_text() == "mine"


@pytest.mark.parametrize(("name", "cause"), [("", "has no custom_nodes"), ("missing", "is not a folder")])
def test_a_folder_that_is_no_comfyui(tmp_path, capsys, name, cause):
    assert main(["install", str(tmp_path / name)]) == 1
    assert cause in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_the_stand_in_for_other_programs_and_its_undoing(tmp_path):
    builder = venv.EnvBuilder(symlinks=True)
    builder.create(tmp_path / "venv")
    python = builder.ensure_directories(tmp_path / "venv").env_exe

    def run(source, *words):
        done = subprocess.run([python, "-I", "-c", source, *words], capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    def command(*words):
        return run("from attention_patch.cli.main import main; exit(main())", "install", "--as-sageattention", *words)

    def found():
        return run("import importlib.util as u; print(getattr(u.find_spec('sageattention'), 'origin', None))")

    site = tmp_path / run("import sysconfig; print(sysconfig.get_path('purelib'))")
    (tmp_path / "custom_nodes").mkdir()
    pack = install(tmp_path).rename(site / "attention_patch")
    assert found() == "None" and "not installed" in command("--undo")
    command()
    assert found().startswith(str(pack))
    assert run("import importlib.metadata as m; print(m.version('sageattention'))") == "2.2.0"

    (real := site / "sageattention.py").touch()
    assert found() == str(real) and f"The real sageattention is at {real}" in command()
    command("--undo")
    assert sorted(path.name for path in site.iterdir()) == ["attention_patch", "sageattention.py"]

    real.unlink()
    command()
    shutil.rmtree(pack)
    assert found() == "None"


@pytest.mark.parametrize("words", [[], ["--undo"], ["--undo", "folder"], ["--as-sageattention", "--undo", "folder"]])
def test_words_that_say_nothing_to_install(words):
    with pytest.raises(SystemExit, match="2"):
        main(["install", *words])
