import random

import pytest
import torch
import transformers

from gpucache import CachedDataset, GpuCachedLoader, OptionError
from gpucache.store.manifest import read_manifest
from tests.support import models
from tests.support.data import build, sentence


@pytest.mark.hub
@pytest.mark.parametrize(("source", "target"), [(None, None), (16, 8), (2, 2), (13, 11)])
def test_seq2seq_batches_equal_t5s_tokenizer(tmp_path, from_hub, source, target):
    rng, tokenizer = random.Random(0), from_hub(transformers.AutoTokenizer, "google-t5/t5-small")
    rows = [{"prompt": sentence(rng, 20), "response": sentence(rng)} for _ in range(12)]
    cache = build(tmp_path, rows, model=tokenizer)
    for batch in GpuCachedLoader(
        cache, batch_size=4, max_source_length=source, max_target_length=target, device="cpu"
    ):

        def stock(column, limit, width, batch=batch):
            cut = tokenizer(
                [rows[n][column] for n in batch.sample_ids], truncation=bool(limit), max_length=limit
            )
            assert width == min(-(-max(map(len, cut["input_ids"])) // 8) * 8, limit or 999)
            return tokenizer.pad(cut, padding="max_length", max_length=width, return_tensors="pt")

        inputs, targets = (
            stock("prompt", source, batch["input_ids"].shape[1]),
            stock("response", target, batch["labels"].shape[1]),
        )
        labels = targets["input_ids"].masked_fill(targets["attention_mask"] == 0, -100)
        torch.testing.assert_close(dict(batch), {**inputs, "labels": labels})
        assert batch.num_tokens == (labels != -100).sum()


@pytest.mark.parametrize("length", [2, 7, 64, 20000])
def test_text_blocks_are_the_documents_joined_and_cut(tmp_path, length):
    rng, tokenizer = random.Random(0), models.tokenizer()
    documents = [sentence(rng, 30) + " <image>" for _ in range(40)]
    documents.insert(7, " ".join(sentence(rng, 50) for _ in range(900)))  # stored in pieces
    cache = build(tmp_path, [{"text": text} for text in documents], model=tokenizer)
    joined = [token for text in documents for token in [*tokenizer.encode(text), tokenizer.eos_token_id]]
    blocks = torch.tensor(joined[: len(joined) // length * length]).view(-1, length)
    assert read_manifest(cache).samples == 41
    seen = []
    for batch in GpuCachedLoader(cache, batch_size=512, max_length=length, device="cpu"):
        assert torch.equal(batch["input_ids"], blocks[batch.sample_ids])
        assert torch.equal(batch["labels"], batch["input_ids"])
        seen += batch.sample_ids
    assert sorted(seen) == list(range(len(blocks)))


def test_too_little_text_for_one_block_is_an_error(tmp_path):
    with pytest.raises(OptionError, match="max_length"):
        CachedDataset(build(tmp_path, [{"text": "short"}]), max_length=100)


@pytest.mark.parametrize(
    ("row", "recipe"),
    [
        ({"text": "a"}, "text"),
        ({"prompt": "a", "response": "b"}, "seq2seq"),
        ({"instruction": "a", "output": "b", "system": "c"}, "chat/qwen-vl"),
    ],
)
def test_with_bytes_the_recipe_follows_from_the_data(tmp_path, row, recipe):
    assert read_manifest(build(tmp_path, [row])).recipe == recipe
