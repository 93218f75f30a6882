"""On any transformers, a part either does its job or names the version that it needs.

CI also runs this file on the oldest version that each part accepts.
"""

import contextlib

import pytest
import torch
import transformers

from gpucache import CachedDataset, GpuCachedLoader, GpuCacheError
from gpucache._versions import OLDEST_TRANSFORMERS, transformers_version
from tests.support import models
from tests.support.data import build, contents, text_rows


@contextlib.contextmanager
def works_or_names_its_version(part):
    oldest = OLDEST_TRANSFORMERS[part]
    if transformers_version() >= oldest:
        yield
        return
    needs = rf"needs transformers {oldest[0]}\.{oldest[1]} or later, and this is {transformers.__version__}"
    with pytest.raises(GpuCacheError, match=needs):
        yield


def test_a_chat_template(tmp_path):
    tokenizer = models.tokenizer()
    with works_or_names_its_version("The recipe chat"):
        ((ids, labels, _),) = contents(
            build(tmp_path, [{"prompt": "a cat", "response": "red"}], model=tokenizer, recipe="chat")
        )
        assert tokenizer.decode(ids).endswith("a cat<|im_end|>\n<|im_start|>assistant\nred<|im_end|>\n")
        assert tokenizer.decode([label for label in labels if label != -100]) == "red<|im_end|>\n"


def test_packing(chat_cache):
    with works_or_names_its_version("pack=True"):
        loader = GpuCachedLoader(chat_cache, batch_size=1, pack=True, max_length=600)
        assert len(next(iter(loader)).sample_ids) > 1


def test_the_trainer(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    dataset = CachedDataset(build(tmp_path, text_rows(tmp_path, 8)))
    with works_or_names_its_version("CachedTrainer"):
        from gpucache.integrations.transformers import CachedTrainer

        def trainer():
            torch.manual_seed(0)
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**models.TEXT))
            options = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "save_steps": 3}
            arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[], **options)
            return CachedTrainer(model, arguments, train_dataset=dataset, eval_dataset=dataset)

        whole, resumed = trainer(), trainer()
        (everything,) = GpuCachedLoader(dataset, batch_size=8, device="cpu")
        assert whole.evaluate()["eval_loss"] == pytest.approx(whole.model(**everything).loss.item(), abs=1e-4)
        whole.train()
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # old versions save NumPy state
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
