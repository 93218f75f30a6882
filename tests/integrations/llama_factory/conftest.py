"""These tests run the real LLaMA-Factory, which needs an environment of its own."""

import os
import sys

import pytest
import transformers


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCACHE_ROOT", str(tmp_path / "caches"))
    monkeypatch.setenv("GPUCACHE_MAX_REJECTED", "0.05")
    # Its launcher looks for torchrun on the PATH.
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])


@pytest.fixture
def steps(monkeypatch):
    """The inputs and the loss of every training step."""
    step, seen = transformers.Trainer.training_step, []

    def watched(self, model, inputs, *rest):
        seen.append((dict(inputs), step(self, model, inputs, *rest)))
        return seen[-1][1]

    monkeypatch.setattr(transformers.Trainer, "training_step", watched)
    return seen
