"""accelerate and plain torch on two gloo ranks. The first test starts this same file under torchrun."""

import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

from gpucache import GpuCachedLoader
from gpucache.integrations.accelerate import gather_for_metrics
from tests.support.data import chat_rows, torchrun, write_jsonl

pytestmark = pytest.mark.slow


def prepare_gather_and_restore(cache, out):
    accelerator = Accelerator(cpu=True)
    for batch_size in (
        3,
        4,
        5,
        6,
    ):  # 26 samples: last steps of 2, 2, 6 and 2 rows, and of 1 and 3 with a limit
        for limit in (26, 25, 23):
            loader = accelerator.prepare(
                GpuCachedLoader(cache, batch_size=batch_size, shuffle=False, limit=limit, device="cpu")
            )
            labels = torch.cat(
                [gather_for_metrics(accelerator, batch, {"a": batch["labels"]})["a"] for batch in loader]
            )
            (alone,) = GpuCachedLoader(
                cache, batch_size=99, shuffle=False, limit=limit, world_size=1, device="cpu"
            )
            assert torch.equal(labels, alone["labels"])
    accelerator.register_for_checkpointing(loader := GpuCachedLoader(cache, batch_size=2))
    batches = iter(loader)
    next(batches)
    accelerator.save_state(out)
    rest = [batch.sample_ids for batch in batches]
    accelerator.wait_for_everyone()
    accelerator.load_state(out)
    assert [batch.sample_ids for batch in loader] == rest
    print(f"restored {len(rest)} steps")
    accelerator.end_training()


def test_the_loader_is_sharded_once_gathered_exactly_and_restored(visualglm_cache, tmp_path):
    assert torchrun("-m", __name__, visualglm_cache, tmp_path).stdout.count("restored 6 steps") == 2


def test_the_torchrun_example_builds_once_trains_and_resumes(tmp_path):
    from tests.support import models

    for part in (models.model("qwen2"), models.processor("qwen2")):
        part.save_pretrained(tmp_path / "model")
    command = (
        "examples/train_torchrun.py",
        write_jsonl(tmp_path / "a.jsonl", chat_rows(tmp_path, 9)),
        tmp_path / "model",
        tmp_path / "out",
    )
    first, second = torchrun(*command).stdout, torchrun(*command).stdout
    assert first.count("Built ") == 1
    assert first.count("step 3: loss") == 2
    assert second.count("up to date") == 2
    assert second.count("loss") == 0


@pytest.mark.hub
def test_the_t5_example_gathers_each_generation_once_and_in_order(tmp_path, from_hub):
    from transformers import AutoTokenizer

    from_hub(AutoTokenizer, "google-t5/t5-small")
    lines = [
        line
        for line in torchrun("examples/t5_accelerate.py", tmp_path).stdout.splitlines()
        if line.startswith("generated:")
    ]
    for word, line in zip(["ank", "Haus", "Buch", "Wasser", "Berlin"], lines, strict=True):
        assert word in line


if __name__ == "__main__":
    prepare_gather_and_restore(*map(Path, sys.argv[1:]))
