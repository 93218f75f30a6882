"""TRL's real DPOTrainer. The test with two ranks starts this same file under torchrun."""

import copy
import json
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file

from gpucache import CachedDataset, OptionError
from tests.support import models
from tests.support.data import build, torchrun
from tests.support.stock import preference_pairs
from tests.support.trainers import arguments, logged

trl = pytest.importorskip("trl")

import datasets  # noqa: E402
import peft  # noqa: E402

from gpucache.integrations.transformers import CachedTrainer  # noqa: E402
from gpucache.integrations.trl import CachedDPOTrainer  # noqa: E402

SIZES = [(56, 84), (112, 56)] * 40


def config(out, **options):
    return arguments(out, trl.DPOConfig, **{"bf16": False, "num_train_epochs": 2, **options})


def as_for_trl(pairs, folder):
    def rows(batch):
        chosen = [copy.deepcopy(pairs[number]) for number in batch["prompt"]]
        for pair in chosen:
            pair["images"] = [ImageOps.exif_transpose(Image.open(folder / name)) for name in pair["images"]]
        return {key: [pair[key] for pair in chosen] for key in chosen[0]}

    return datasets.Dataset.from_dict({"prompt": range(len(pairs))}).with_transform(rows)


def as_text(pair):
    return {
        key: [{**message, "content": message["content"][-1].get("text", "what")} for message in pair[key]]
        for key in ("prompt", "chosen", "rejected")
    }


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {}),
        ("qwen2", {"gradient_accumulation_steps": 2, "loss_type": ["ipo", "sft"]}),
        ("text", {"max_length": None}),
    ],
)
def test_every_steps_loss_equals_trls_own(tmp_path, family, options):
    pairs = [pair for pair in preference_pairs(tmp_path, 12, seed=0, sizes=SIZES) if pair["images"]][:7]
    assert len(pairs) == 7  # so that the last step is uneven
    if family == "text":
        pairs = list(map(as_text, pairs))
        processor, model, theirs = models.tokenizer(), models.text_model, datasets.Dataset.from_list(pairs)
    else:
        processor, model, theirs = (
            models.processor(family),
            lambda: models.model(family),
            as_for_trl(pairs, tmp_path),
        )

    def trained(kind, dataset):
        arguments = config(tmp_path, train_sampling_strategy="sequential", **options)
        trainer = kind(model(), model(), arguments, train_dataset=dataset, processing_class=processor)
        trainer.train()
        return trainer

    stock = trained(trl.DPOTrainer, theirs)
    ours = trained(CachedDPOTrainer, CachedDataset(build(tmp_path, pairs, model=processor)))
    assert len({round(loss, 3) for loss in logged(stock)}) >= 4
    assert logged(ours) == pytest.approx(logged(stock), abs=1e-4)
    assert logged(ours, "rewards/margins") == pytest.approx(logged(stock, "rewards/margins"), abs=1e-4)


def train_evaluate_and_resume(folder, name, batch_size):
    def trainer(run, count):
        options = config(
            folder / name / f"{run}-{count}",
            per_device_train_batch_size=int(batch_size),
            per_device_eval_batch_size=int(batch_size),
            save_strategy="steps",
            save_steps=2,
            optim="sgd",  # Adam and clipping hide a wrong scale
            max_grad_norm=0,
            learning_rate=1.0,
        )
        dataset = CachedDataset(folder / "cache", limit=count)
        return CachedDPOTrainer(
            models.model("qwen2"),
            args=options,
            train_dataset=dataset,
            eval_dataset=dataset,
            processing_class=models.processor("qwen2"),
            peft_config=peft.LoraConfig(target_modules=["q_proj", "v_proj"]),
        )

    result = []
    for count in (9, 11):  # in the last step a rank has no pair, or one fewer than the other
        whole = trainer("whole", count)
        whole.train()
        result += [*logged(whole), *logged(whole, "rewards/margins"), whole.evaluate()["eval_loss"]]
    whole.save_model()
    resumed = trainer("resumed", 11)
    resumed.train(resume_from_checkpoint=str(folder / name / "whole-11/checkpoint-2"))
    resumed.save_model()
    if whole.is_world_process_zero():
        (folder / name / "result.json").write_text(json.dumps(result))


@pytest.mark.slow
def test_two_ranks_train_and_evaluate_as_one_and_resume_exactly(tmp_path):
    build(tmp_path, preference_pairs(tmp_path, 11, seed=0, sizes=SIZES), model=models.processor("qwen2"))
    train_evaluate_and_resume(tmp_path, "one", 4)
    torchrun("-m", __name__, tmp_path, "two", 2)
    one, two = (json.loads((tmp_path / name / "result.json").read_text()) for name in ("one", "two"))
    assert len({round(value, 3) for value in one}) > 10
    assert two == pytest.approx(one, abs=1e-4)
    whole, resumed = (
        load_file(tmp_path / "two" / run / "adapter_model.safetensors") for run in ("whole-11", "resumed-11")
    )
    torch.testing.assert_close(whole, resumed, rtol=0, atol=0)


def test_what_cannot_be_honoured_is_refused(tmp_path):
    tokenizer, row = models.tokenizer(), {"prompt": "what", "chosen": "the cat", "rejected": "so"}
    pairs = CachedDataset(build(tmp_path, [row], model=tokenizer))
    plain = CachedDataset(
        build(tmp_path, [{"prompt": "what", "response": "so"}], out="plain", model=tokenizer)
    )

    def trainer(dataset=pairs, **options):
        given = {"train_dataset": dataset, "processing_class": tokenizer}
        return CachedDPOTrainer(
            models.text_model(), models.text_model(), config(tmp_path, **options), **given
        )

    for name, value in {
        "precompute_ref_log_probs": True,
        "padding_free": True,
        "truncation_mode": "keep_end",
    }.items():
        with pytest.raises(OptionError, match=name):
            trainer(**{name: value})
    with pytest.raises(OptionError, match="needs pairs"):
        trainer(plain)
    with pytest.raises(OptionError, match="predict"):
        trainer().predict(pairs)
    with pytest.raises(OptionError, match="CachedDPOTrainer"):
        CachedTrainer(models.text_model(), arguments(tmp_path), train_dataset=pairs).train()


if __name__ == "__main__":
    train_evaluate_and_resume(Path(sys.argv[1]), *sys.argv[2:])
