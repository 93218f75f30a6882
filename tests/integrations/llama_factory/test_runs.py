"""Whole runs of LLaMA-Factory: their caches, mixtures, ranks and checkpoints."""

import json
import os

import numpy as np
import pytest
import torch
import transformers
import yaml

from gpucache import CachedDataset
from gpucache.cli import main
from tests.support.data import ROOT, only_cache, python, torchrun, write_jsonl
from tests.support.factory import chats, pairs, write_run

pytest.importorskip("llamafactory")


def test_the_cache_is_reused_and_rebuilt_only_when_stale(tmp_path, capsys):
    rows = chats(tmp_path, 4, [(56, 56)])
    command = ["llamafactory", "train", str(write_run(tmp_path, "qwen2", "chat", rows, max_steps=1))]
    for expected in ("Built", "up to date"):
        assert main(command) == 0
        assert expected in capsys.readouterr().out
    write_jsonl(tmp_path / "chat.jsonl", rows[::-1])
    assert main([*command, "overwrite_cache=false"]) == 1
    assert "overwrite_cache: true" in capsys.readouterr().err
    assert main(command) == 0
    assert "Built" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "num_samples", "expected"),
    [
        ({}, 3, [3, 4]),
        ({}, 13, [13, 4]),
        ({"max_samples": 2}, 3, [2, 2]),
        ({"mix_strategy": "interleave_under"}, None, [4, 4]),
        ({"mix_strategy": "interleave_under", "interleave_probs": "0.6,0.4"}, None, [6, 4]),
        ({"mix_strategy": "interleave_over", "interleave_probs": "0.5,0.5"}, None, [8, 8]),
        ({"mix_strategy": "interleave_once"}, None, [8, 4]),
    ],
)
def test_num_samples_and_interleaving_give_their_counts(tmp_path, steps, settings, num_samples, expected):
    rows = [row for row in chats(tmp_path, 10, [(56, 56)]) if row["images"]]
    config = write_run(tmp_path, "qwen2", "chat", rows, per_device_train_batch_size=1, **settings)
    write_jsonl(tmp_path / "texts.jsonl", [{"instruction": "what", "output": "so " * n} for n in range(1, 5)])
    listed = json.loads((tmp_path / "dataset_info.json").read_text())
    listed["chat"]["num_samples"], listed["texts"] = num_samples, {"file_name": "texts.jsonl"}
    (tmp_path / "dataset_info.json").write_text(json.dumps(listed))
    assert main(["llamafactory", "train", str(config), "dataset=chat,texts"]) == 0
    for has_images, size, count in zip((True, False), (len(rows), 4), expected, strict=True):
        seen = [
            str(inputs["input_ids"].tolist())
            for inputs, _ in steps
            if ("pixel_values" in inputs) == has_images
        ]
        assert len(seen) == count
        assert len(set(seen)) == min(size, count)


def test_a_mixture_is_split_before_anything_repeats(tmp_path, steps):
    settings = {"val_size": 0.3, "do_eval": True, "per_device_train_batch_size": 1}
    config = write_run(tmp_path, "qwen2", "chat", chats(tmp_path, 20, [(56, 56)]), **settings)
    listed = json.loads((tmp_path / "dataset_info.json").read_text())
    listed["chat"]["num_samples"] = 40
    (tmp_path / "dataset_info.json").write_text(json.dumps(listed))
    assert main(["llamafactory", "train", str(config)]) == 0
    cache = only_cache(tmp_path / "caches")
    for_training = CachedDataset(cache, split="train", val_fraction=0.3, split_seed=42)
    assert (
        len(steps)
        == 2 * len({str(inputs["input_ids"].tolist()) for inputs, _ in steps})
        == 2 * len(for_training)
    )


def test_a_deepspeed_config_is_passed_through(tmp_path, monkeypatch):
    class Reached(Exception):
        pass

    def stop(arguments):
        raise Reached(arguments["deepspeed"])

    monkeypatch.setattr("llamafactory.train.tuner.get_train_args", stop)
    with pytest.raises(Reached, match=r"zero3\.json"):
        main(
            [
                "llamafactory",
                "train",
                str(write_run(tmp_path, "text", "documents", [], deepspeed="zero3.json")),
            ]
        )


@pytest.mark.parametrize("launch", ["flags under torchrun", "its own launcher"])
def test_two_ranks_pack_split_and_evaluate(tmp_path, launch):
    settings = {
        "val_size": 3,
        "do_eval": True,
        "neat_packing": True,
        "cutoff_len": 256,
        "disable_shuffling": False,
        "ddp_backend": "gloo",
    }
    config = write_run(tmp_path, "qwen2", "chat", chats(tmp_path, 20, [(56, 56)]), **settings)
    if launch == "its own launcher":
        python(
            "-m",
            "gpucache",
            "llamafactory",
            "train",
            config,
            env={**os.environ, "FORCE_TORCHRUN": "1", "NPROC_PER_NODE": "2"},
        )
    else:
        flags = [
            each
            for name, value in yaml.safe_load(config.read_text()).items()
            for each in (f"--{name}", value)
        ]
        torchrun("-m", "gpucache", "llamafactory", "train", *flags)
    assert np.isfinite(json.loads((tmp_path / "out/eval_results.json").read_text())["eval_loss"])
    assert (tmp_path / "out/adapter_model.safetensors").exists()
    cache = only_cache(tmp_path / "caches")
    held_out = CachedDataset(cache, split="val", val_fraction=3 / 20, split_seed=42)
    results = json.loads((tmp_path / "out/eval_results.json").read_text())
    evaluated = results["eval_samples_per_second"] * results["eval_runtime"]
    assert round(evaluated) == len(held_out)


def test_dpo_on_two_ranks_equals_one(tmp_path):
    settings = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 1.0, "num_train_epochs": 2}
    settings |= {"stage": "dpo", "eval_dataset": "pairs", "do_eval": True}
    config = write_run(tmp_path, "qwen2", "pairs", pairs(tmp_path, 7), **settings)

    def losses():
        history = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
        evaluated = json.loads((tmp_path / "out/eval_results.json").read_text())["eval_loss"]
        return [*(entry["loss"] for entry in history if "loss" in entry), evaluated]

    assert main(["llamafactory", "train", str(config), "per_device_train_batch_size=4"]) == 0
    one = losses()
    torchrun("-m", "gpucache", "llamafactory", "train", config, "ddp_backend=gloo")
    assert len({round(loss, 3) for loss in one}) == 5
    assert losses() == pytest.approx(one, abs=1e-4)


def test_resuming_in_mid_epoch_ends_with_the_same_weights(tmp_path):
    from safetensors.torch import load_file

    command = [
        "llamafactory",
        "train",
        str(
            write_run(
                tmp_path,
                "qwen2",
                "chat",
                chats(tmp_path, 10, [(56, 56)]),
                save_steps=2,
                disable_shuffling=False,
            )
        ),
    ]
    assert (
        main(command)
        == main(
            [
                *command,
                f"output_dir={tmp_path}/resumed",
                f"resume_from_checkpoint={tmp_path}/out/checkpoint-2",
            ]
        )
        == 0
    )
    torch.testing.assert_close(
        *(load_file(tmp_path / run / "adapter_model.safetensors") for run in ("out", "resumed")),
        rtol=0,
        atol=0,
    )


@pytest.mark.hub
def test_the_example_config_trains(tmp_path, monkeypatch, steps, from_hub):
    from_hub(transformers.AutoTokenizer, "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.chdir(ROOT / "examples/llamafactory")
    assert main(["llamafactory", "train", "sft.yaml", f"output_dir={tmp_path}/out"]) == 0
    cache = only_cache(tmp_path / "caches")
    for_training = CachedDataset(cache, split="train", val_fraction=0.25, split_seed=42)
    assert len(CachedDataset(cache)) == 8
    assert sum(len(inputs["input_ids"]) for inputs, _ in steps) == len(for_training) < 8
