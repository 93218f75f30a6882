"""The real TRL. The test with two ranks starts this same file under torchrun."""

import dataclasses
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from gpucache import CachedDataset, OptionError
from tests.support import models
from tests.support.data import ROOT, build, chat_rows, text_rows, torchrun
from tests.support.stock import conversations, upright_pictures
from tests.support.trainers import arguments, logged

trl = pytest.importorskip("trl")

import datasets  # noqa: E402
import peft  # noqa: E402

from gpucache.integrations.trl import CachedSFTTrainer  # noqa: E402

# With TRL's markers around what the assistant writes.
MARKED = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% set text %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for c in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if c.type == 'image' else c.text }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endset %}"
    "{% if m.role == 'assistant' %}{% generation %}{{ text }}{% endgeneration %}"
    "{% else %}{{ text }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def config(out, **options):
    return arguments(out, trl.SFTConfig, **{"bf16": False, "num_train_epochs": 1, **options})


@pytest.mark.parametrize("with_images", [False, True])
@pytest.mark.parametrize(("accumulation", "lora"), [(1, False), (2, True)])
def test_every_steps_loss_equals_trls_own(tmp_path, with_images, accumulation, lora):
    if with_images:
        processor = models.processor("qwen2")
        rows = conversations(tmp_path, 9, seed=0, sizes=[(56, 84), (112, 56)] * 30)
        rows = [row for row in rows if row["images"]]
        opened = upright_pictures(rows, tmp_path)
        theirs = datasets.Dataset.from_list([{"number": number, "images": 0} for number in range(len(rows))])
        theirs.set_transform(
            lambda batch: {
                "messages": [json.loads(json.dumps(rows[number]["messages"])) for number in batch["number"]],
                "images": [opened[number] for number in batch["number"]],
            }
        )
    else:
        processor, rows = models.tokenizer(), text_rows(tmp_path, 9)
        theirs = datasets.Dataset.from_list(rows)
    processor.chat_template = MARKED
    ours = CachedDataset(build(tmp_path, rows, model=processor))

    def losses(kind, dataset):
        options = config(
            tmp_path,
            assistant_only_loss=True,
            gradient_accumulation_steps=accumulation,
            num_train_epochs=2,
            train_sampling_strategy="sequential",
            remove_unused_columns=not with_images,
        )
        trainer = kind(
            models.model("qwen2") if with_images else models.text_model(),
            options,
            train_dataset=dataset,
            processing_class=processor,
            peft_config=peft.LoraConfig(target_modules=["q_proj"]) if lora else None,
        )
        trainer.train()
        return logged(trainer)

    expected = losses(trl.SFTTrainer, theirs)
    assert len(expected) >= 4
    assert losses(CachedSFTTrainer, ours) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "mistral3"])
def test_a_packed_step_with_images_has_the_loss_of_its_samples_apart(tmp_path, family):
    processor = models.processor(family)
    cache = build(tmp_path, conversations(tmp_path, 5, seed=0, sizes=[(60, 90)] * 30), model=processor)

    def trained(**options):
        trainer = CachedSFTTrainer(
            models.model(family),
            config(tmp_path, max_length=1200, **options),
            train_dataset=CachedDataset(cache),
            processing_class=processor,
        )
        trainer.train()
        return trainer

    packed, apart = (
        trained(packing=True, per_device_train_batch_size=1),
        trained(per_device_train_batch_size=5),
    )
    assert logged(packed) == pytest.approx(logged(apart), abs=1e-4)
    assert logged(packed, "num_tokens")[0] == 1200
    assert packed.args.packing


def train_evaluate_and_resume(folder, name, batch_size):
    processor, out = models.processor("smolvlm"), folder / name

    def trainer(run):
        options = config(
            out / run,
            num_train_epochs=2,
            per_device_train_batch_size=int(batch_size),
            packing=True,
            max_length=200,
            save_strategy="steps",
            save_steps=2,
            optim="sgd",  # Adam and clipping hide a wrong scale
            max_grad_norm=0,
            learning_rate=0.1,
        )
        return CachedSFTTrainer(
            models.model("smolvlm"),
            options,
            train_dataset=CachedDataset(folder / "cache"),
            eval_dataset=CachedDataset(folder / "cache"),
            processing_class=processor,
            peft_config=peft.LoraConfig(target_modules=["q_proj"]),
        )

    whole = trainer("whole")
    whole.train()
    result = {"steps": logged(whole), "evaluated": whole.evaluate()["eval_loss"]}
    whole.save_model()
    resumed = trainer("resumed")
    resumed.train(resume_from_checkpoint=str(out / "whole/checkpoint-2"))
    resumed.save_model()
    if whole.is_world_process_zero():
        (out / "result.json").write_text(json.dumps(result))


@pytest.mark.slow
def test_two_ranks_pack_train_and_evaluate_as_one_and_resume_exactly(tmp_path):
    build(tmp_path, chat_rows(tmp_path, 24), model=models.processor("smolvlm"))
    train_evaluate_and_resume(tmp_path, "one", 4)
    torchrun("-m", __name__, tmp_path, "two", 2)
    one, two = (json.loads((tmp_path / name / "result.json").read_text()) for name in ("one", "two"))
    assert len(one["steps"]) > 4
    assert two["steps"] == pytest.approx(one["steps"], abs=1e-3)
    assert two["evaluated"] == pytest.approx(one["evaluated"], abs=1e-3)
    for name in ("one", "two"):
        whole, resumed = (
            load_file(tmp_path / name / run / "adapter_model.safetensors") for run in ("whole", "resumed")
        )
        torch.testing.assert_close(whole, resumed, rtol=0, atol=0)


@pytest.fixture
def text_trainer(tmp_path):
    def make(dataset=(), built=(), **options):
        cache = build(
            tmp_path, text_rows(tmp_path, 9), model=models.tokenizer(), overwrite=True, **dict(built)
        )
        return CachedSFTTrainer(
            models.text_model(),
            config(tmp_path, **options),
            train_dataset=CachedDataset(cache, **dict(dataset)),
            eval_dataset=CachedDataset(cache),
            processing_class=models.tokenizer(),
        )

    return make


REFUSED = {
    "truncation_mode": "keep_end",
    "eval_packing": True,
    "pad_to_multiple_of": 64,
    "dataset_text_field": "body",
    "dataset_kwargs": {"add_special_tokens": False},
    "padding_free": True,
    "packing_strategy": "wrapped",
    "completion_only_loss": False,
    "chat_template_path": "another/model",
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(text_trainer, name):
    with pytest.raises(OptionError, match=name):
        text_trainer(packing=name == "packing_strategy", **{name: REFUSED[name]})


def test_no_option_of_the_installed_trl_has_been_overlooked():
    honoured = {"max_length", "packing", "shuffle_dataset", "assistant_only_loss", "eos_token", "pad_token"}
    not_of_data = {"model_init_kwargs", "trust_remote_code", "router_aux_loss_coef", "loss_type"}
    not_of_data |= {"activation_offloading", "dataset_num_proc"}
    own = {field.name for field in dataclasses.fields(trl.SFTConfig)}
    own -= {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    manual = (ROOT / "docs/trainers.md").read_text(encoding="utf-8")
    assert all(f"`{name}" in manual for name in {*honoured, *REFUSED})
    assert own <= {*honoured, *not_of_data, *REFUSED}


@pytest.mark.filterwarnings("ignore:.*left out")
def test_max_length_is_honoured_unless_the_dataset_has_another(text_trainer):
    trainer = text_trainer(max_length=48)
    loaders = trainer.get_train_dataloader(), trainer.get_eval_dataloader()
    assert [max(batch["input_ids"].shape[1] for batch in loader) for loader in loaders] == [48, 48]
    assert max(len(item["input_ids"]) for item in text_trainer({"max_length": 56}).train_dataset) == 56
    with pytest.raises(OptionError, match="max_length=48"):
        text_trainer({"max_length": 56}, max_length=48)
    with pytest.raises(OptionError, match="max_length=4096"):
        text_trainer({"max_length": 1024}, max_length=4096)


def test_documents_are_in_blocks_of_max_length_and_only_with_packing(tmp_path):
    dataset = CachedDataset(build(tmp_path, [{"text": "the cat sits " * 200}] * 9, model=models.tokenizer()))

    def trainer(**options):
        given = {"train_dataset": dataset, "processing_class": models.tokenizer()}
        return CachedSFTTrainer(models.text_model(), config(tmp_path, max_length=64, **options), **given)

    assert {batch["input_ids"].shape[1] for batch in trainer(packing=True).get_train_dataloader()} == {64}
    with pytest.raises(OptionError, match="packing=False"):
        trainer()


def test_options_that_agree_with_the_cache_are_accepted(text_trainer, tmp_path):
    (path := tmp_path / "template.jinja").write_text(MARKED, encoding="utf-8")
    built = {"chat_template": path, "train_on": "all"}
    trainer = text_trainer(built=built, chat_template_path=str(path), completion_only_loss=False)
    assert trainer.processing_class.chat_template == MARKED
    with pytest.raises(OptionError, match="assistant_only_loss"):
        text_trainer(built=built, assistant_only_loss=True)


if __name__ == "__main__":
    train_evaluate_and_resume(Path(sys.argv[1]), *sys.argv[2:])
