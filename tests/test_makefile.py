"""What the Makefile would run, by `make --dry-run`."""

import re
import shutil
import subprocess

import pytest

from tests.support.data import ROOT

pytestmark = pytest.mark.skipif(
    not (shutil.which("make") and (ROOT / "Makefile").exists()), reason="needs make and a checkout"
)


@pytest.fixture
def commands(tmp_path):
    """With an environment whose Python only answers the question for torch's CUDA."""

    def dry_run(*arguments, torch_cuda="13"):
        interpreter = tmp_path / "bin" / "python"
        interpreter.parent.mkdir(exist_ok=True)
        interpreter.write_text(f"#!/bin/sh\necho {torch_cuda}\n")
        interpreter.chmod(0o755)
        command = ["make", "--dry-run", f"VENV={tmp_path}", *arguments]
        clean = {"PATH": "/usr/bin:/bin"}  # without the variables of a `make test` above us
        return subprocess.run(command, cwd=ROOT, env=clean, capture_output=True, text=True, check=True).stdout

    return dry_run


def installs(commands):
    return re.findall(r'pip install --editable "?([^"\s]+)', commands)


@pytest.mark.parametrize("target", [["demo"], ["bench"], ["build-cache", "DATA=train.json"]], ids=str)
def test_a_users_targets_install_only_the_package_and_dali(commands, target):
    assert installs(commands(*target)) == [".", ".[cuda13]"]


def test_dali_follows_torchs_cuda_unless_it_is_chosen(commands):
    assert installs(commands("demo", torch_cuda="11")) == [".", ".[cuda11]"]
    assert installs(commands("demo", torch_cuda="")) == ["."]
    assert installs(commands("demo", "DALI=cuda12")) == [".", ".[cuda12]"]
    assert installs(commands("test", torch_cuda="")) == [".", ".[dev,cuda12]"]


def test_a_chosen_torch_replaces_the_one_there_and_the_rest_follows(commands, tmp_path):
    for stamp in (".installed-core", ".installed-dali-auto"):
        (tmp_path / stamp).touch()
    assert installs(commands("demo")) == []
    text = commands("demo", "TORCH_INDEX=https://download.pytorch.org/whl/cu126", torch_cuda="12")
    assert installs(text) == [".", ".[cuda12]"]
    assert text.index("torch torchvision --index-url https://download") < text.index("--editable")


@pytest.mark.parametrize("target", ["docker-build", "docker-run", "docker-test"])
@pytest.mark.parametrize(
    ("stack", "tag", "transformers"),
    [("default", "cuda11.8", "5."), ("visualglm", "cuda11.8-visualglm", "4.33.")],
)
def test_each_image_has_its_own_tag_and_pins_that_ci_installs(commands, target, stack, tag, transformers):
    text = commands(target, f"STACK={stack}")
    assert set(re.findall(r"gpucache:(\S+)", text)) == {tag}
    (pins,) = re.findall(r"PINS=(\S+)", text)
    assert f"\ntransformers=={transformers}" in (ROOT / pins).read_text()
    assert f"--requirement {pins}\n" in (ROOT / ".ci" / "run").read_text()
