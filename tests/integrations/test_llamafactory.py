"""The real LLaMA-Factory, which needs an environment of its own."""

import json
import os
import random
import re
import sys

import numpy as np
import pytest
import torch
import transformers
import yaml
from PIL import Image

from gpucache import CachedDataset
from gpucache.cli import main
from tests.support.data import ROOT, levels, python, save_picture, sentence, torchrun, write_jsonl

pytest.importorskip("llamafactory")

from llamafactory.train.tuner import run_exp

from tests.support import models
from tests.support.factory import write_run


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


def chats(folder, count, sizes):
    rng, rows = random.Random(0), []
    for number in range(count):
        images = [
            save_picture(folder / f"{number}-{n}.jpg", *rng.choice(sizes), number + n)
            for n in range(number % 3 + number % 2)
        ]
        texts = [
            "<image>" * len(images) + sentence(rng),
            *(sentence(rng) for _ in range(1 + 2 * (number % 2))),
        ]
        rows.append(
            {
                "messages": [
                    {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)
                ],
                "images": images,
            }
        )
    return rows


def both_ways(config, steps):
    # Its forked workers would hang in OpenMP, which this process has already used.
    run_exp({**yaml.safe_load(config.read_text()), "preprocessing_num_workers": None})
    stock = steps.copy()
    steps.clear()
    assert main(["llamafactory", "train", str(config)]) == 0
    assert stock
    for (ours, our_loss), (theirs, their_loss) in zip(steps, stock, strict=True):
        for key in {"input_ids", "labels", "attention_mask", "image_grid_thw"} & theirs.keys():
            width = theirs[key].shape[1]  # it pads pretraining rows only to the longest
            assert torch.equal(ours[key][:, :width], theirs[key]), key
        assert our_loss.item() == pytest.approx(their_loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("qwen2", [(56, 84), (112, 56)], {}),
        (
            "qwen2",
            [(56, 56)],
            {"cutoff_len": 100, "mask_history": True, "max_samples": 6, "preprocessing_num_workers": 2},
        ),
        ("qwen3", [(64, 96)], {"gradient_accumulation_steps": 2}),
        ("llava", [(56, 56)], {}),
    ],
)
def test_sft_matches_the_stock_run(tmp_path, steps, family, sizes, settings):
    both_ways(write_run(tmp_path, family, "chat", chats(tmp_path, 10, sizes), **settings), steps)


@pytest.mark.parametrize("settings", [{}, {"packing": True}, {"packing": False}])
def test_pretraining_matches_the_stock_run(tmp_path, steps, settings):
    rng = random.Random(0)
    rows = [{"text": sentence(rng, 40)} for _ in range(20)]
    both_ways(write_run(tmp_path, "text", "documents", rows, stage="pt", cutoff_len=32, **settings), steps)


def pairs(folder, count):
    rows = chats(folder, count, [(56, 84), (112, 56)])
    for number, row in enumerate(rows):
        row["chosen"] = row["messages"].pop()
        row["rejected"] = {"role": "assistant", "content": "so " + sentence(random.Random(number), 30)}
    return rows


@pytest.mark.parametrize(
    "settings",
    [{}, {"cutoff_len": 100, "gradient_accumulation_steps": 2, "pref_ftx": 0.1}, {"pref_loss": "orpo"}],
)
def test_dpo_matches_the_stock_run(tmp_path, steps, settings):
    both_ways(write_run(tmp_path, "qwen2", "pairs", pairs(tmp_path, 9), stage="dpo", **settings), steps)
    assert len({round(loss.item(), 3) for _, loss in steps}) >= 4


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


@pytest.mark.parametrize("dataset", ["chat", "questions"])
def test_predictions_are_its_own_and_come_once_on_two_ranks(tmp_path, monkeypatch, dataset):
    rows = chats(tmp_path, 7, [(56, 84)])
    if dataset == "questions":
        rows = [{"instruction": row["messages"][0]["content"], "images": row["images"]} for row in rows]
    settings = {"do_train": False, "do_predict": True, "predict_with_generate": True, "eval_dataset": dataset}
    settings |= {"max_new_tokens": 5, "do_sample": False, "per_device_eval_batch_size": 2}
    config = write_run(tmp_path, "qwen2", dataset, rows, **settings)
    config.write_text(config.read_text().replace(f"\ndataset: {dataset}\n", "\n"))

    def predictions():
        path = tmp_path / "out/generated_predictions.jsonl"
        lines = path.read_text(encoding="utf-8").splitlines()
        path.unlink()
        return lines

    def with_token_types(model, **inputs):
        """Its collator leaves them out, and the model then loses the positions that it was trained with."""
        return generate(
            model, **inputs, mm_token_type_ids=(inputs["input_ids"] == model.config.image_token_id).long()
        )

    generate = transformers.GenerationMixin.generate
    with monkeypatch.context() as patch:
        patch.setattr(transformers.GenerationMixin, "generate", with_token_types)
        run_exp(yaml.safe_load(config.read_text()))
    theirs = predictions()
    assert len({json.loads(line)["predict"] for line in theirs}) > 1
    assert main(["llamafactory", "train", str(config)]) == 0
    assert predictions() == theirs
    if dataset == "chat":
        torchrun("-m", "gpucache", "llamafactory", "train", config, "ddp_backend=gloo")
        assert predictions() == theirs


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
    (cache,) = (tmp_path / "caches").glob("*/")
    for_training = CachedDataset(cache, split="train", val_fraction=0.3, split_seed=42)
    assert (
        len(steps)
        == 2 * len({str(inputs["input_ids"].tolist()) for inputs, _ in steps})
        == 2 * len(for_training)
    )


def test_grids_and_pixels_equal_its_own_at_every_size(tmp_path, backend):
    from llamafactory.data.mm_plugin import get_mm_plugin

    from gpucache import GpuCachedLoader
    from gpucache.recipes.visions.llamafactory import FactoryVision
    from gpucache.recipes.visions.qwen_vl import QwenVl

    processor = models.processor("qwen2", size={"shortest_edge": 56 * 56, "longest_edge": 12845056})
    plugin, rng = get_mm_plugin("qwen2_vl", image_token="<|image_pad|>"), random.Random(0)
    its_inputs = plugin._get_mm_inputs  # noqa: SLF001
    vision = FactoryVision(family=QwenVl.from_processor(processor), pixel_range=(32 * 32, 768 * 768))
    sizes = [
        (1, 1),
        (1, 300),
        (9, 9000),
        (7000, 20),
        (3000, 4000),
        *((int(2 ** rng.uniform(0, 11.5)), int(2 ** rng.uniform(0, 11.5))) for _ in range(150)),
    ]
    for height, width in sizes:
        ((_, *grid),) = its_inputs([Image.new("L", (width, height))], [], [], processor)[
            "image_grid_thw"
        ].tolist()
        assert [side // 14 for side in vision.geometry(height, width).views[0][:2]] == grid, (height, width)
    assert len(vision.geometry(3000, 4000).ids) == 768

    rows = chats(tmp_path, 6, [(1000, 1300), (20, 25), (333, 500)])[1:]
    assert main(["llamafactory", "train", str(write_run(tmp_path, "qwen2", "chat", rows, max_steps=1))]) == 0
    processor = models.processor("qwen2")
    loader = GpuCachedLoader(
        next((tmp_path / "caches").glob("*/")), batch_size=1, shuffle=False, backend=backend
    )
    for row, batch in zip(rows, loader, strict=True):
        theirs = its_inputs([str(tmp_path / name) for name in row["images"]], [], [], processor)
        assert (
            levels(batch["pixel_values"], theirs["pixel_values"], processor.image_processor.image_std) <= 0.5
        )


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
    "option",
    [
        "streaming=true",
        "tokenized_path=x",
        "stage=kto",
        "train_on_prompt=true",
        "template=qwen",
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(tmp_path, capsys, option):
    config = write_run(tmp_path, "qwen2", "chat", chats(tmp_path, 2, [(56, 56)]), max_steps=1)
    assert main(["llamafactory", "train", str(config), option]) == 2
    assert option.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_an_older_release_is_refused(monkeypatch, capsys):
    monkeypatch.setattr("llamafactory.extras.env.VERSION", "0.9.4")
    assert main(["llamafactory", "train", "a.yaml"]) == 2
    assert "0.9.4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen2", {"packing": True}), ("qwen2", {"stage": "dpo"}), ("text", {"stage": "pt"})],
)
def test_a_newer_release_is_tried_with_a_warning(tmp_path, monkeypatch, steps, family, settings):
    monkeypatch.setattr("llamafactory.extras.env.VERSION", "0.10.0")
    if family == "text":
        data = "documents", [{"text": f"so {number} end " * 9} for number in range(20)]
    elif "stage" in settings:
        data = "pairs", pairs(tmp_path, 4)
    else:
        data = "chat", chats(tmp_path, 12, [(56, 84), (300, 200)])
    config = write_run(
        tmp_path, family, *data, max_steps=1, cutoff_len=32 if family == "text" else 400, **settings
    )
    with pytest.warns(UserWarning, match=r"not been tested with LLaMA-Factory 0\.10\.0"):
        assert main(["llamafactory", "train", str(config)]) == 0
    assert len(steps) == 1


@pytest.mark.parametrize("change", ["a hook is gone", "pictures are resized otherwise"])
def test_a_newer_release_that_differs_is_refused(tmp_path, monkeypatch, capsys, steps, change):
    monkeypatch.setattr("llamafactory.extras.env.VERSION", "0.10.0")
    if change == "a hook is gone":
        monkeypatch.delattr("llamafactory.train.sft.workflow.SFTDataCollatorWith4DAttentionMask")
    else:
        resize = "llamafactory.data.mm_plugin.Qwen2VLPlugin._preprocess_image"
        monkeypatch.setattr(resize, lambda self, image, **_: image.resize((140, 140)))
    config = write_run(tmp_path, "qwen2", "chat", chats(tmp_path, 4, [(56, 84)]), max_steps=1)
    assert main(["llamafactory", "train", str(config)]) == 2
    reason = "lacks a name" if change == "a hook is gone" else "other tokens"
    assert reason in capsys.readouterr().err.splitlines()[-1]
    assert not steps


def templates_in_the_manual():
    manual = (ROOT / "docs/trainers.md").read_text(encoding="utf-8")
    return re.findall(
        r"`(\w+)`", re.search(r"Images work with the\stemplates (.*?)\.\s", manual, re.DOTALL)[1]
    )


def test_the_manual_lists_every_template_that_is_accepted_with_images():
    from llamafactory.data.template import TEMPLATES

    plugins = {name: type(template.mm_plugin).__name__ for name, template in TEMPLATES.items()}
    accepted = {
        name
        for name, plugin in plugins.items()
        if plugin in ("Qwen2VLPlugin", "Qwen3VLPlugin", "LlavaPlugin")
    }
    assert set(templates_in_the_manual()) == accepted


@pytest.mark.parametrize("template", templates_in_the_manual())
def test_every_template_that_is_accepted_with_images_gives_its_own_batches(tmp_path, steps, template):
    from llamafactory.data.template import TEMPLATES

    plugin = TEMPLATES[template].mm_plugin
    family = {"Qwen2VLPlugin": "qwen2", "Qwen3VLPlugin": "qwen3", "LlavaPlugin": "llava"}[
        type(plugin).__name__
    ]
    sizes = {"qwen2": [(56, 84)], "qwen3": [(64, 96)], "llava": [(56, 56)]}[family]
    rows = chats(tmp_path, 6, sizes)
    if TEMPLATES[template].efficient_eos:  # as the manual says
        rows = [row for row in rows if len(row["messages"]) == 2]
    config = write_run(tmp_path, family, "chat", rows, template=template)
    if plugin.image_token == "<|imgpad|>":  # the tiny model's token, under this template's name for it
        for path in (tmp_path / "model").glob("*"):
            if path.suffix in (".json", ".jinja"):
                path.write_text(path.read_text().replace("<|image_pad|>", plugin.image_token))
        settings = json.loads((tmp_path / "model/tokenizer_config.json").read_text())
        settings["image_token"] = plugin.image_token
        (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(settings))
    both_ways(config, steps)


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
    (cache,) = (tmp_path / "caches").glob("*/")
    held_out = CachedDataset(cache, split="val", val_fraction=3 / 20, split_seed=42)
    results = json.loads((tmp_path / "out/eval_results.json").read_text())
    evaluated = results["eval_samples_per_second"] * results["eval_runtime"]
    assert round(evaluated) == len(held_out)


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
    (cache,) = (tmp_path / "caches").glob("*/")
    for_training = CachedDataset(cache, split="train", val_fraction=0.25, split_seed=42)
    assert len(CachedDataset(cache)) == 8
    assert sum(len(inputs["input_ids"]) for inputs, _ in steps) == len(for_training) < 8
