"""Batches, losses and predictions equal LLaMA-Factory's own."""

import json
import random
import re

import pytest
import torch
import transformers
import yaml
from PIL import Image

from gpucache.cli import main
from tests.support import models
from tests.support.data import ROOT, levels, only_cache, sentence, torchrun
from tests.support.factory import chats, pairs, write_run

pytest.importorskip("llamafactory")

from llamafactory.train.tuner import run_exp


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


@pytest.mark.parametrize(
    "settings",
    [{}, {"cutoff_len": 100, "gradient_accumulation_steps": 2, "pref_ftx": 0.1}, {"pref_loss": "orpo"}],
)
def test_dpo_matches_the_stock_run(tmp_path, steps, settings):
    both_ways(write_run(tmp_path, "qwen2", "pairs", pairs(tmp_path, 9), stage="dpo", **settings), steps)
    assert len({round(loss.item(), 3) for _, loss in steps}) >= 4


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
    loader = GpuCachedLoader(only_cache(tmp_path / "caches"), batch_size=1, shuffle=False, backend=backend)
    for row, batch in zip(rows, loader, strict=True):
        theirs = its_inputs([str(tmp_path / name) for name in row["images"]], [], [], processor)
        assert (
            levels(batch["pixel_values"], theirs["pixel_values"], processor.image_processor.image_std) <= 0.5
        )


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
