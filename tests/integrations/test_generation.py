"""`predict_with_generate`. The test with two ranks starts this same file under torchrun."""

import json
import sys
from pathlib import Path

import pytest
import transformers

from gpucache import CachedDataset, OptionError
from gpucache.integrations.transformers import CachedTrainer, CachedTrainerMixin
from tests.support import models
from tests.support.data import build, torchrun
from tests.support.stock import SIZES, conversations, stock_prompts
from tests.support.trainers import arguments

NEW_TOKENS = 5


class Generating(CachedTrainerMixin, transformers.Seq2SeqTrainer):
    pass


def trainer(folder, kind=CachedTrainer, **options):
    greedy = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False)
    given = {"predict_with_generate": True, "generation_config": greedy}
    return kind(
        models.model("qwen2"), arguments(folder, transformers.Seq2SeqTrainingArguments, **given), **options
    )


def unpadded(rows):
    return [row[row != -100].tolist() for row in rows]


@pytest.fixture
def rows(tmp_path):
    rows = conversations(tmp_path, 7, seed=1, sizes=SIZES)
    build(tmp_path, rows, model=models.processor("qwen2"))
    return rows


def stock_answers(rows, folder):
    processor, model = models.processor("qwen2"), models.model("qwen2")
    batches = (stock_prompts(processor, [row], folder) for row in rows)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    return [model.generate(**batch, **options)[0, -NEW_TOKENS:].tolist() for batch in batches]


@pytest.mark.parametrize(
    ("kind", "prompts_only"), [(CachedTrainer, False), (Generating, False), (Generating, True)]
)
def test_predictions_are_the_stock_pipelines_and_labels_the_last_answers(tmp_path, rows, kind, prompts_only):
    output = trainer(tmp_path, kind).predict(CachedDataset(tmp_path / "cache", prompts_only=prompts_only))
    assert unpadded(output.predictions) == stock_answers(rows, tmp_path)
    references = models.processor("qwen2").batch_decode(unpadded(output.label_ids))
    assert references == [row["messages"][-1]["content"][0]["text"] + "<|im_end|>\n" for row in rows]


def test_evaluation_generates_only_for_metrics(tmp_path, rows):
    dataset = CachedDataset(tmp_path / "cache")
    assert trainer(tmp_path).evaluate(dataset)["eval_loss"] > 0
    scored = trainer(tmp_path, compute_metrics=lambda output: {"shape": list(output.predictions.shape)})
    assert scored.evaluate(dataset.select([4, 1, 2]))["eval_shape"] == [3, NEW_TOKENS]


def test_prompts_serve_neither_training_nor_a_loss(tmp_path, rows):
    prompts = CachedDataset(tmp_path / "cache", prompts_only=True)
    with pytest.raises(OptionError, match="without prompts_only"):
        trainer(tmp_path, train_dataset=prompts).train()
    with pytest.raises(OptionError, match="compute_metrics"):
        trainer(tmp_path).evaluate(prompts)


@pytest.mark.slow
def test_two_ranks_give_each_samples_answer_once(tmp_path, rows):
    torchrun("-m", __name__, tmp_path)
    assert json.loads((tmp_path / "answers.json").read_text()) == stock_answers(rows, tmp_path)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    predicting = trainer(out)
    answers = unpadded(predicting.predict(CachedDataset(out / "cache")).predictions)
    if predicting.is_world_process_zero():
        (out / "answers.json").write_text(json.dumps(answers))
