"""Every page's samples run as written, beside small data and a tiny model that has the real one's name."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from tests.support import models
from tests.support.data import ROOT, build, chat_rows, contents, python, save_picture, write_jsonl

README, CHINESE = ROOT / "README.md", ROOT / "README.zh-CN.md"
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [README, CHINESE, *MANUAL, ROOT / "benchmarks/README.md"]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
STAND_INS = {"Qwen/Qwen2-VL-7B-Instruct": "qwen2", SMOLVLM: "smolvlm"}


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [line for line in lines if line.startswith(("gpucache ", "python examples/"))]


@pytest.fixture
def folder(tmp_path):
    for name in ("cat.jpg", "dog.jpg"):
        save_picture(tmp_path / name)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def run(page, folder, **environment):
    """Returns what its commands and its Python have printed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": folder, "env": {**os.environ, "PATH": path, **environment}}
    printed = ""
    for command in commands(page):
        done = subprocess.run(command, shell=True, capture_output=True, text=True, **options)
        assert done.returncode == 0, command + done.stdout + done.stderr
        printed += done.stdout
    return printed + python("-c", "".join(blocks(page, "python")), **options).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in MANUAL if commands(page) or blocks(page, "python")], ids=lambda page: page.name
)
def test_a_pages_samples_run(page, folder):
    for module in ("accelerate", "lightning", "ray", "trl"):
        pytest.importorskip(module)
    rows = chat_rows(folder, 20)
    (folder / "more").mkdir()
    write_jsonl(folder / "train.json", rows[:16])
    write_jsonl(folder / "more" / "rest.jsonl", rows[16:])
    for name, family in STAND_INS.items():
        for part in (models.processor(family), models.model(family)):
            part.save_pretrained(folder / name)
    run(page, folder, HF_HUB_OFFLINE="1")


@pytest.mark.slow
@pytest.mark.hub
def test_the_readmes_first_screen_prints_what_it_shows(folder, from_hub):
    from_hub(transformers.AutoProcessor, SMOLVLM)

    def without_figures(text):
        return re.sub(r"\d+\.\d+", "", text.replace(str(folder), "..."))

    printed = without_figures(run(README, folder))
    shown = [line.strip() for block in blocks(README, "text") for line in without_figures(block).splitlines()]
    assert len(shown) > 5
    assert [line for line in shown if line not in printed and line != "..."] == []


@pytest.mark.parametrize("language", ["sh", "python", "text"])
def test_the_chinese_readme_has_the_same_samples(language):
    english, chinese = (re.sub(r" +# .*", "", "".join(blocks(page, language))) for page in (README, CHINESE))
    assert english == chinese


def test_every_row_that_the_manual_shows_is_a_sample(folder):
    (rows,) = blocks(ROOT / "docs" / "data.md", "jsonl")
    (folder / "rows.jsonl").write_text(rows, encoding="utf-8")
    samples = contents(build(folder, folder / "rows.jsonl", recipe="chat"))
    assert [len(images) for _, _, images in samples] == [1, 1, 2, 1, 0, 1, 0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_file_that_the_architecture_names_exists():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = set(re.findall(r"\b(?:\w+/)+\w+\.py", text))
    assert len(paths) > 20
    assert [
        path for path in paths if not (ROOT / "gpucache" / path).exists() and not (ROOT / path).exists()
    ] == []
