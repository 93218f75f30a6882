"""The real Trainer. The test with two ranks starts this same file under torchrun."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from gpucache import CachedDataset, ModelError, OptionError
from gpucache.integrations.transformers import CachedTrainer, CachedTrainerMixin
from gpucache.loading.reading import Reader
from tests.support import models
from tests.support.data import build, chat_rows, python, torchrun
from tests.support.stock import conversations, stock_batch
from tests.support.trainers import arguments, logged


def losses(trainer):
    trainer.train()
    return logged(trainer)


def assistant_labels(batch, tokenizer):
    """By scanning for ChatML's markers, where the recipe works from character offsets."""
    header, end = tokenizer.encode("<|im_start|>assistant\n"), tokenizer.eos_token_id
    labels = torch.full_like(batch["input_ids"], -100)
    for ids, target in zip(batch["input_ids"].tolist(), labels, strict=True):
        for start in (n for n in range(len(header), len(ids)) if ids[n - len(header) : n] == header):
            stop = ids.index(end, start) + 2
            target[start:stop] = torch.tensor(ids[start:stop])
    return labels


@pytest.mark.parametrize(("accumulation", "lora"), [(1, False), (3, True)])
def test_every_steps_loss_matches_the_stock_data_path(tmp_path, accumulation, lora):
    processor, rows = (
        models.processor("qwen2"),
        conversations(tmp_path, 13, seed=0, sizes=[(56, 84), (112, 56)] * 30),
    )
    dataset = CachedDataset(build(tmp_path, rows, model=processor))

    def model():
        if not lora:
            return models.model("qwen2")
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(models.model("qwen2"), peft.LoraConfig(target_modules=["q_proj"]))

    def collate(own):
        batch = stock_batch(processor, own, tmp_path)
        return {**batch, "labels": assistant_labels(batch, processor.tokenizer)}

    options = {
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": 2,
        "train_sampling_strategy": "sequential",
    }
    stock = transformers.Trainer(
        model(), arguments(tmp_path, remove_unused_columns=False, **options), collate, rows
    )
    ours = CachedTrainer(
        model(), arguments(tmp_path, **options), train_dataset=dataset, processing_class=processor
    )
    for batch, expected in zip(ours.get_train_dataloader(), stock.get_train_dataloader(), strict=True):
        assert torch.equal(batch["input_ids"], expected["input_ids"])
        assert torch.equal(batch["labels"], expected["labels"])
    assert losses(ours) == pytest.approx(losses(stock), abs=1e-4)
    assert ours.state.global_step == 2 * -(-7 // accumulation)


def train_evaluate_and_resume(folder, name, batch_size):
    """Writes the weights of a whole run and of a resumed one, and the untrained model's evaluation."""
    dataset, out = CachedDataset(folder / "cache", max_length=400), folder / name
    options = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": int(batch_size),
        "save_strategy": "steps",
        "save_steps": 3,
        # Adam and clipping hide a wrong scale, and Adam tells a dummy image's zero gradient from none.
        "optim": "sgd",
        "max_grad_norm": 0,
    }

    def trainer(run):
        made = CachedTrainer(
            models.model("smolvlm"),
            arguments(out / run, **options),
            train_dataset=dataset,
            eval_dataset=dataset,
        )
        made.preprocess_logits_for_metrics = lambda logits, _: logits.argmax(-1)
        return made

    whole = trainer("whole")
    predicted = whole.predict(dataset)
    tokens = [
        row[labels != -100].tolist()
        for row, labels in zip(predicted.predictions, predicted.label_ids, strict=True)
    ]
    result = {"loss": whole.evaluate()["eval_loss"], "predictions": tokens, "steps": losses(whole)}
    whole.save_model()
    resumed = trainer("resumed")
    resumed.train(resume_from_checkpoint=str(out / "whole/checkpoint-6"))
    resumed.save_model()
    if whole.is_world_process_zero():
        (out / "result.json").write_text(json.dumps(result))


@pytest.mark.slow
def test_two_ranks_evaluate_and_train_as_one_and_resume_exactly(tmp_path):
    build(tmp_path, chat_rows(tmp_path, 13), model=models.processor("smolvlm"))
    train_evaluate_and_resume(tmp_path, "one", 4)
    torchrun("-m", __name__, tmp_path, "two", 2)
    one, two = (json.loads((tmp_path / name / "result.json").read_text()) for name in ("one", "two"))
    assert two["loss"] == pytest.approx(one["loss"], abs=1e-5)
    assert len(two["predictions"]) == 13
    assert two["predictions"] == one["predictions"]
    assert two["steps"] == pytest.approx(one["steps"], abs=1e-3)
    for name in ("one", "two"):
        torch.testing.assert_close(
            *(load_file(tmp_path / name / run / "model.safetensors") for run in ("whole", "resumed")),
            rtol=0,
            atol=0,
        )


def test_packed_training_loses_no_sample_between_epochs_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("gpucache.plan.order.WINDOW", 7)  # so that epochs differ in length
    rows = [{**row, "images": []} for row in chat_rows(tmp_path, 40)]
    dataset = CachedDataset(build(tmp_path, rows, model=models.tokenizer()), max_length=150)

    class Watched(CachedTrainer):
        def training_step(self, model, inputs, *rest):
            self.seen = [*getattr(self, "seen", []), *inputs.sample_ids]
            return super().training_step(model, inputs, *rest)

    def trainer():
        options = arguments(
            tmp_path,
            num_train_epochs=5,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            save_strategy="steps",
            save_steps=13,
        )
        return Watched(models.text_model(), options, train_dataset=dataset, loader_options={"pack": True})

    whole, resumed = trainer(), trainer()
    whole.train()
    plan = Reader(dataset.source, batch_size=1, seed=whole.args.seed, pack=True).plan
    assert len({plan.count_steps(epoch) for epoch in range(5)}) > 1
    assert [sorted(whole.seen[40 * epoch : 40 * epoch + 40]) for epoch in range(4)] == [list(range(40))] * 4
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-13"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_the_mixin_serves_seq2seq_generation(tmp_path):
    class Mine(CachedTrainerMixin, transformers.Seq2SeqTrainer):
        pass

    config = transformers.T5Config(
        vocab_size=263, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=256
    )
    dataset = CachedDataset(build(tmp_path, [{"prompt": "p" * n, "response": str(n)} for n in range(1, 6)]))
    options = arguments(
        tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=5
    )
    output = Mine(transformers.T5ForConditionalGeneration(config), options).predict(dataset)
    assert len(output.predictions) == 5
    assert bytes(output.label_ids[:, 0].tolist()) == b"12345"
    assert np.isfinite(output.metrics["test_loss"])


def test_a_checkpoints_processor_serves_what_was_trained(tmp_path):
    from PIL import Image

    template = "{{ greeting | default('') }}" + models.SMOL
    options = {"chat_template": template, "template_options": {"greeting": 'It\'s "me"\n'}}
    cache = build(
        tmp_path,
        chat_rows(tmp_path, 6),
        model=models.processor("smolvlm"),
        processor_options={"do_image_splitting": False},
        **options,
    )
    given = models.processor("smolvlm")
    trainer = CachedTrainer(
        models.model("smolvlm"),
        arguments(tmp_path, max_steps=1, save_strategy="steps", save_steps=1),
        train_dataset=CachedDataset(cache),
        processing_class=given,
    )
    trainer.train()
    saved = transformers.AutoProcessor.from_pretrained(tmp_path / "checkpoint-1")
    picture = Image.new("RGB", (300, 300))
    assert saved.image_processor(picture, return_tensors="pt")["pixel_values"].shape[1] == 1
    assert given.image_processor(picture, return_tensors="pt")["pixel_values"].shape[1] == 10
    chat = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    assert saved.apply_chat_template(chat) == 'It\'s "me"\n' + given.apply_chat_template(chat)
    assert saved.apply_chat_template(chat, greeting="") == given.apply_chat_template(chat)
    assert len(CachedDataset(cache, processor=saved)) == 6


def test_a_checkpoints_processor_has_the_datasets_pixel_budget(tmp_path):
    processor = models.processor("qwen2")
    cache = build(tmp_path, chat_rows(tmp_path, 6), model=processor, max_pixels=20_000)
    trainer = CachedTrainer(
        models.model("qwen2"),
        arguments(tmp_path),
        train_dataset=CachedDataset(cache, max_pixels=5000),
        eval_dataset=CachedDataset(cache),
        processing_class=processor,
    )
    assert np.isfinite(trainer.evaluate()["eval_loss"])
    trainer.save_model()
    assert transformers.AutoProcessor.from_pretrained(tmp_path).image_processor.size["longest_edge"] == 5000


def test_what_cannot_be_honoured_is_refused(tmp_path):
    dataset = CachedDataset(
        build(tmp_path, [{"prompt": "a", "response": "b"}], model=models.tokenizer()), max_length=99
    )

    def trainer(model_type="llama", **options):
        return CachedTrainer(
            models.text_model(model_type), arguments(tmp_path), train_dataset=dataset, **options
        )

    with pytest.raises(ModelError, match="template"):
        trainer(processing_class=models.tokenizer(chat_template=models.SMOL))
    with pytest.raises(OptionError, match="data_collator"):
        trainer(data_collator=list)
    with pytest.raises(OptionError, match="batch_size"):
        trainer(loader_options={"batch_size": 3})
    with pytest.raises(OptionError, match="bloom"):
        trainer("bloom", loader_options={"pack": True}).train()


@pytest.mark.hub
@pytest.mark.slow
def test_the_smolvlm_examples_held_out_loss_falls_and_it_scores_its_answers(tmp_path, from_hub):
    pytest.importorskip("peft")
    from_hub(transformers.AutoProcessor, "HuggingFaceTB/SmolVLM-256M-Instruct")
    printed = python("examples/finetune_smolvlm.py", "--out", tmp_path).stdout
    before, after = map(float, re.search(r"held-out loss: (\S+) -> (\S+)", printed).groups())
    assert after < before / 2
    rows = [json.loads(line) for line in (tmp_path / "shapes/train.jsonl").read_text().splitlines()]
    scored = re.findall(r"sample (\d+): (right|wrong): (.*)", printed)
    assert "right" in [verdict for _, verdict, _ in scored]
    for sample_id, verdict, answer in scored:
        assert (verdict == "right") == (answer == repr(rows[int(sample_id)]["answer"]))


if __name__ == "__main__":
    train_evaluate_and_resume(Path(sys.argv[1]), *sys.argv[2:])
