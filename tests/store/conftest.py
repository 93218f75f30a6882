import json
import shutil
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def unpacked_release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    for part in ("caches", "llamafactory", "misread"):
        with tarfile.open(Path(__file__).parent / "format-1" / f"{part}.tar.xz") as tar:
            tar.extractall(folder / part, filter="data")
    return folder


@pytest.fixture
def release(unpacked_release, tmp_path, monkeypatch):
    """Enters a copy of a folder that the first release recorded, and returns what it recorded."""

    def enter(part, within="."):
        shutil.copytree(unpacked_release / part / within, tmp_path / "release")
        monkeypatch.chdir(tmp_path / "release")
        return json.loads((unpacked_release / part / "recorded.json").read_text())

    return enter
