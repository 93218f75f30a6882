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


@pytest.fixture(autouse=True)
def ranks_pause_before_they_end(tmp_path, monkeypatch):
    """It destroys gloo at once, and torch 2.7 deadlocks if that is still freeing a collective's tensors."""
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text(
        "import os, time\n"
        "if 'RANK' in os.environ:\n"
        "    import torch.distributed as dist\n"
        "    destroy = dist.destroy_process_group\n"
        "    dist.destroy_process_group = lambda: time.sleep(1) or destroy()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def steps(monkeypatch):
    """The inputs and the loss of every training step."""
    step, seen = transformers.Trainer.training_step, []

    def watched(self, model, inputs, *rest):
        seen.append((dict(inputs), step(self, model, inputs, *rest)))
        return seen[-1][1]

    monkeypatch.setattr(transformers.Trainer, "training_step", watched)
    return seen
