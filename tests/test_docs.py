"""Every page's samples run as written, beside small data and a tiny model that has the real one's name."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import models
from tests.support.data import ROOT, build, chat_rows, contents, python, save_picture, write_jsonl

PAGES = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]
MODEL = "Qwen/Qwen2-VL-7B-Instruct"
# The README's loop takes the reader's own model.
PRELUDE = f"""
from transformers import AutoModelForImageTextToText
model = AutoModelForImageTextToText.from_pretrained({MODEL!r}, device_map="auto")
"""


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [line for line in lines if line.startswith("gpucache ")]


@pytest.fixture
def folder(tmp_path):
    for name in ("cat.jpg", "dog.jpg"):
        save_picture(tmp_path / name)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) or blocks(page, "python")], ids=lambda page: page.name
)
def test_a_pages_samples_run(page, folder):
    for module in ("accelerate", "lightning", "ray", "trl"):
        pytest.importorskip(module)
    rows = chat_rows(folder, 20)
    (folder / "more").mkdir()
    write_jsonl(folder / "train.json", rows[:16])
    write_jsonl(folder / "more" / "rest.jsonl", rows[16:])
    for part in (models.processor("qwen2"), models.model("qwen2")):
        part.save_pretrained(folder / MODEL)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": folder, "env": {**os.environ, "PATH": path, "HF_HUB_OFFLINE": "1"}}
    for command in commands(page):
        done = subprocess.run(command, shell=True, capture_output=True, text=True, **options)
        assert done.returncode == 0, command + done.stdout + done.stderr
    if samples := blocks(page, "python"):
        python("-c", "".join([PRELUDE, *samples]), **options)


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
