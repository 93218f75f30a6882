"""The package as users get it: installed outside the checkout, it builds a cache and trains from it."""

import os
import shutil

import pytest

from tests.support.data import ROOT, python

pytestmark = pytest.mark.slow


@pytest.fixture
def checkout():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return ROOT


def wheel(checkout, folder):
    pytest.importorskip("build")
    python("-m", "build", "--outdir", folder / "dist", checkout)  # by way of the sdist, so both are checked
    return next((folder / "dist").glob("*.whl"))


def git_url(checkout, folder):
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize(("requirement", "has_compiler"), [(wheel, True), (git_url, False)])
def test_an_installed_copy_builds_and_trains(checkout, tmp_path, monkeypatch, requirement, has_compiler):
    site = tmp_path / "site"
    if not has_compiler:
        monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    python("-m", "pip", "install", "--no-deps", "--target", site, requirement(checkout, tmp_path))
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert python("-c", "import gpucache; print(gpucache.__file__)", **options).stdout.startswith(str(site))
    assert (site / "gpucache" / "py.typed").exists()
    assert any((site / "gpucache" / "decode").glob("_normalise.*.so")) == has_compiler

    trained = python(shutil.copy(checkout / "examples" / "demo.py", tmp_path), **options).stdout
    losses = [float(line.split()[-1]) for line in trained.splitlines() if " loss " in line]
    assert losses[-1] < losses[0] / 2

    (tmp_path / "rows.csv").write_text("prompt,response\nping,pong\n")
    python(site / "bin" / "gpucache", "build", "rows.csv", "--out", "cache", "--model", "bytes", **options)
    python(site / "bin" / "gpucache", "show", "cache", "--html", "page.html", **options)
    assert "pong" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("machine", ["aarch64", "x86_64"])
def test_linux_installs_from_wheels_alone(checkout, machine):
    pytest.importorskip("uv")
    target = ["--python-platform", f"{machine}-manylinux_2_28", "--python-version", "3.11"]
    options = ["--extra", "cuda13", "--only-binary", ":all:", "--system-certs"]
    pins = python("-m", "uv", "pip", "compile", checkout / "pyproject.toml", *target, *options).stdout
    assert "nvidia-dali-cuda130==" in pins
    assert ("cykooz-resizer==" in pins) == (machine == "x86_64")
