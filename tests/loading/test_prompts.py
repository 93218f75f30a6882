"""`prompts_only`, against the stock processor with `add_generation_prompt`."""

import itertools

import pytest
import torch
import transformers
from PIL import Image

from gpucache import CachedDataset, Collator, Decoder, GpuCachedLoader, OptionError
from tests.support import models
from tests.support.data import build, save_picture
from tests.support.resuming import ranks
from tests.support.stock import RECIPES, SIZES, assert_same_batch, conversations, stock_prompts
from tests.support.templates import CONVERSATIONS, ORIGINALS, TOOLS, source, stock_call, tokenizer_for


@pytest.mark.parametrize("family", [*RECIPES, "mistral3", "onevision"])
def test_prompts_are_the_stock_processors(tmp_path, family):
    processor, rows = models.processor(family), conversations(tmp_path, 8, seed=1, sizes=SIZES)
    if family == "onevision":  # whose own processor cannot mix rows with and without images
        rows = [row for row in rows if row["images"]]
    dataset = CachedDataset(build(tmp_path, rows, model=processor), prompts_only=True, processor=processor)
    batches = list(GpuCachedLoader(dataset, batch_size=4, device="cpu"))
    for batch in batches:
        assert_same_batch(batch, stock_prompts(processor, [rows[n] for n in batch.sample_ids], tmp_path))
    apart = Decoder(dataset, device="cpu")(Collator(dataset)([dataset[n] for n in batches[0].sample_ids]))
    torch.testing.assert_close(dict(apart), dict(batches[0]))
    assert "labels" not in dataset[0]


@pytest.mark.parametrize("name", ORIGINALS)
@pytest.mark.slow
def test_every_real_template_gives_its_own_generation_prompt(tmp_path, name):
    tokenizer, rows, expected = tokenizer_for(source(name)), [], []
    for kind, messages in CONVERSATIONS.items():
        options = {"tools": TOOLS} if "tool" in kind else {}
        if stock := stock_call(tokenizer, messages, **options):
            form, _ = stock
            prompt = tokenizer.apply_chat_template(form[:-1], add_generation_prompt=True, **options)
            rows.append({"messages": messages, **options})
            expected.append(prompt["input_ids"])
    dataset = CachedDataset(build(tmp_path, rows, model=tokenizer, max_rejected=0), prompts_only=True)
    assert len(rows) >= 3
    assert [item["input_ids"].tolist() for item in dataset] == expected


@pytest.mark.parametrize(
    ("family", "template"),
    [
        # As Mistral's, which moves the last question's images.
        ("qwen2", models.CHATML.replace("{% if m.content is", "{{ 'Now: ' * loop.last }}{% if m.content is")),
        ("llava", models.ENDLESS_VICUNA),
    ],
)
def test_a_prompt_need_not_begin_as_its_sample_does(tmp_path, family, template):
    processor, rows = models.processor(family), conversations(tmp_path, 6, seed=1, sizes=SIZES)
    processor.chat_template = template
    cache = build(tmp_path, rows, model=processor, train_on="all")
    (batch,) = GpuCachedLoader(cache, batch_size=6, shuffle=False, device="cpu", prompts_only=True)
    assert_same_batch(batch, stock_prompts(processor, rows, tmp_path))


def test_what_follows_the_last_answer_is_no_part_of_the_prompt(tmp_path):
    roles = itertools.cycle(("user", "assistant"))
    messages = [{"role": next(roles), "content": text} for text in ("<image>a", "b", "<image>c")]
    names = [save_picture(tmp_path / f"{number}.jpg", seed=number) for number in range(2)]
    cache = build(tmp_path, [{"messages": messages, "images": names}])
    (item,) = CachedDataset(cache, prompts_only=True)
    assert bytes(token for token in item["input_ids"].tolist() if token < 256) == b"user\naassistant\n"
    assert [bytes(image.data) for image in item["images"]] == [(tmp_path / names[0]).read_bytes()]


def test_a_prompt_is_left_out_and_never_cut(tmp_path):
    cache = build(tmp_path, [{"prompt": "p" * n, "response": "r" * 50} for n in (1, 2, 3)], recipe="chat")
    with pytest.warns(UserWarning, match="1 samples .* max_length=20 is shorter than their prompts"):
        dataset = CachedDataset(cache, prompts_only=True, max_length=20)
    assert [len(item["input_ids"]) for item in dataset] == [19, 20]


@pytest.mark.parametrize("family", ["qwen2", "smolvlm", "gemma3", "mistral3"])
def test_ranks_have_equal_shapes_and_a_dummy_changes_no_output(tmp_path, family):
    processor, model = models.processor(family), models.model(family)
    rows = conversations(tmp_path, 5, seed=1, sizes=SIZES)[2:]
    dataset = CachedDataset(build(tmp_path, rows, model=processor), prompts_only=True, processor=processor)

    def answers(loaders):
        found = {}
        for batches in zip(*loaders, strict=True):
            assert len({batch["input_ids"].shape for batch in batches}) == 1
            for batch in batches:
                assert len(loaders) == 1 or "pixel_values" in batch
                tokens = model.generate(**batch, max_new_tokens=4, do_sample=False)[:, -4:]
                found.update(zip(batch.sample_ids, tokens.tolist(), strict=False))
        return found

    assert answers(ranks(dataset, 2, batch_size=1)) == answers(ranks(dataset, 1, batch_size=1))


def test_seq2seq_gives_its_sources_and_other_recipes_say_no(tmp_path, visualglm_cache):
    cache = build(tmp_path, [{"prompt": "p" * n, "response": "r"} for n in (1, 9)])
    (whole,), (sources,) = (
        GpuCachedLoader(cache, batch_size=2, device="cpu", prompts_only=flag) for flag in (False, True)
    )
    del whole["labels"]
    torch.testing.assert_close(dict(sources), dict(whole))
    with pytest.raises(OptionError, match="prompts_only"):
        CachedDataset(visualglm_cache, prompts_only=True)


@pytest.mark.slow
@pytest.mark.hub
def test_the_real_smolvlm_answers_as_it_does_in_the_stock_pipeline(tmp_path, from_hub):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = from_hub(transformers.AutoProcessor, name, backend="pil", do_image_splitting=False)
    model = from_hub(transformers.AutoModelForImageTextToText, name, dtype=torch.float32)
    rows = []
    for colour, question in (
        ("red", "What colour is this?"),
        ("blue", "Name the colour of this, in a word."),
    ):
        Image.new("RGB", (300, 200), colour).save(tmp_path / f"{colour}.jpg")
        asked = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": colour}]}
        rows.append({"messages": [asked, answer], "images": [f"{colour}.jpg"]})
    cache = build(tmp_path, rows, model=processor)
    (batch,) = GpuCachedLoader(cache, batch_size=2, shuffle=False, device="cpu", prompts_only=True)
    ours, theirs = (
        model.generate(**inputs, max_new_tokens=8, do_sample=False)
        for inputs in (batch, stock_prompts(processor, rows, tmp_path))
    )
    assert torch.equal(ours, theirs)
    red, blue = processor.batch_decode(ours[:, batch["input_ids"].shape[1] :])
    assert "red" in red.lower()
    assert "blue" in blue.lower()
