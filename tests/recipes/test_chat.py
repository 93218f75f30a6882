"""Templates, labels, and the checks that a cache and a model belong together."""

import pytest
import torch
import transformers

from gpucache import CachedDataset, GpuCachedLoader, ModelError, OptionError, StaleCacheError
from tests.support import models
from tests.support.data import build, rejections, save_picture
from tests.support.rows import chat
from tests.support.stock import conversations, expected_text, stock_batch, supervised_text


@pytest.fixture(params=["local", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub)])
def tokenizer(request, from_hub):
    return (
        models.tokenizer()
        if request.param == "local"
        else from_hub(transformers.AutoTokenizer, request.param)
    )


@pytest.mark.parametrize(
    "answer", ["plain", "\n\nafter newlines", " after a space", "猫🐈", "ends in a space "]
)
def test_ids_are_stock_and_the_whole_answer_is_supervised(tmp_path, tokenizer, answer):
    rows = [chat("hi", answer, "and?", answer), chat("a", "b")]
    (batch,) = GpuCachedLoader(build(tmp_path, rows, model=tokenizer), batch_size=2, shuffle=False)
    assert batch.keys() == {"input_ids", "attention_mask", "labels"}
    for row, ids, mask in zip(rows, batch["input_ids"], batch["attention_mask"], strict=True):
        assert ids[mask == 1].tolist() == tokenizer.apply_chat_template(row["messages"], return_dict=False)
    # The header's newline is supervised only where it has merged with the answer's.
    assert supervised_text(tokenizer, batch["labels"][0]) in [
        (lead + answer + "<|im_end|>\n") * 2 for lead in ("", "\n" * answer[0].isspace())
    ]
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    assert (batch["labels"][1] == tokenizer.eos_token_id).sum() == 1


def test_labels_can_be_the_last_turn_or_everything(tmp_path):
    processor = models.processor("qwen2")
    rows = [chat("<image>a", "first", "b", "second", image=save_picture(tmp_path / "a.jpg"))]
    last, every = (
        CachedDataset(build(tmp_path, rows, out=each, model=processor, train_on=each))[0]
        for each in ("last", "all")
    )
    assert supervised_text(processor.tokenizer, last["labels"]) == "second<|im_end|>\n"
    assert (every["labels"] == -100).tolist() == (every["input_ids"] == processor.image_token_id).tolist()


@pytest.mark.parametrize("family", ["qwen2", "smolvlm", "llava"])
def test_a_literal_image_token_stays_text(tmp_path, family):
    processor, name = models.processor(family), save_picture(tmp_path / "a.jpg")
    answer = "Write <image> or <|image_pad|>, then <|box_start|>"
    rows = [chat("<image>How, <|image_pad|>?", answer, image=name), chat("<image>How?", "so", image=name)]
    literal, plain = CachedDataset(build(tmp_path, rows, model=processor))
    assert (literal["input_ids"] == processor.image_token_id).sum() == (
        plain["input_ids"] == processor.image_token_id
    ).sum()
    assert answer in supervised_text(processor.tokenizer, literal["labels"])
    if family == "qwen2":  # grounding data relies on its other special tokens
        assert processor.tokenizer.convert_tokens_to_ids("<|box_start|>") in literal["labels"]


REASONING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def test_a_template_that_rewrites_earlier_turns_gets_right_masks(tmp_path):
    rows = [chat("a", "<think>hm</think>one", "b", "<think>ah</think>two"), chat("a", "b")]
    tokenizer = models.tokenizer(chat_template=REASONING)
    labels = CachedDataset(build(tmp_path, rows, model=tokenizer))[0]["labels"]
    assert supervised_text(tokenizer, labels) == "one<|im_end|>\n<think>ah</think>two<|im_end|>\n"
    counting = models.tokenizer(chat_template="{{ messages | length }}" + REASONING)
    labels = CachedDataset(build(tmp_path, rows, out="counted", model=counting))[0]["labels"]
    assert supervised_text(tokenizer, labels) == "one<|im_end|>\n<think>ah</think>two<|im_end|>\n"


def test_rows_that_a_text_model_or_its_template_cannot_take_are_rejected(tmp_path):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    rows = [
        chat("a", "b"),
        chat("a", "b", system="s"),
        chat("a", "b", image=save_picture(tmp_path / "a.jpg")),
    ]
    cache = build(
        tmp_path, rows, model=models.tokenizer(chat_template=strict + models.CHATML), max_rejected=1
    )
    first, second = (each["reason"] for each in rejections(cache))
    assert "No system role" in first
    assert "takes no images" in second


def add_a_token(monkeypatch, processor):
    replace = type(processor).replace_image_token
    monkeypatch.setattr(
        type(processor), "replace_image_token", lambda *given, **named: replace(*given, **named) + "!"
    )


def change_the_filter(monkeypatch, processor):
    resize = transformers.Qwen2VLImageProcessorPil.resize
    monkeypatch.setattr(
        transformers.Qwen2VLImageProcessorPil,
        "resize",
        lambda *given, **named: resize(*given, **{**named, "resample": 0}),
    )


@pytest.mark.parametrize(
    ("change", "sign"), [(add_a_token, "row 1: .* from token"), (change_the_filter, "pixel_values is off by")]
)
def test_the_build_stops_where_the_stock_processor_disagrees(tmp_path, monkeypatch, change, sign):
    processor = models.processor("qwen2")
    change(monkeypatch, processor)
    with pytest.raises(ModelError, match=sign):
        build(tmp_path, [chat("<image>a", "b", image=save_picture(tmp_path / "a.jpg"))], model=processor)
    assert not (tmp_path / "cache/manifest.json").exists()


@pytest.mark.parametrize("change", [None, "transformers", "gpucache", "processor"])
def test_a_rebuild_compares_pictures_again_only_if_something_has_changed(tmp_path, monkeypatch, change):
    processor = models.processor("qwen2")
    rows = [chat("<image>a", answer, image=save_picture(tmp_path / "a.jpg")) for answer in "bc"]
    build(tmp_path, rows[:1], model=processor)
    change_the_filter(monkeypatch, processor)  # which only a comparison can notice
    if change is None:
        assert len(CachedDataset(build(tmp_path, rows[::-1], model=processor, overwrite=True))) == 2
        return
    if change == "processor":
        monkeypatch.setattr(processor.image_processor, "a_new_setting", True, raising=False)
    else:
        release = "transformers_release" if change == "transformers" else "gpucache.__version__"
        later = (lambda: "99.0") if change == "transformers" else "99.0"
        monkeypatch.setattr(f"gpucache.builder.reuse.verdict.{release}", later)
    with pytest.raises(ModelError, match="pixel_values is off by"):
        build(tmp_path, rows[::-1], model=processor, overwrite=True)


def test_a_cache_is_refused_for_another_model_but_not_for_harmless_changes(tmp_path):
    rows = [chat("<image>a", "b", image=save_picture(tmp_path / "a.jpg"))]
    processor = models.processor("qwen2")
    processor.save_pretrained(tmp_path / "model")
    cache = build(tmp_path, rows, model=tmp_path / "model")
    processor.tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    build(tmp_path, rows, model=processor)
    assert [len(CachedDataset(cache, processor=each)) for each in (processor, processor.tokenizer)] == [1, 1]
    processor.chat_template = processor.chat_template.replace("Be kind", "Be brief")
    others = {
        "template": processor,
        "vocabulary": models.tokenizer(["<x>"]),
        "patch": models.processor("qwen3"),
    }
    for sign, other in others.items():
        with pytest.raises(ModelError, match=sign):
            GpuCachedLoader(cache, batch_size=1, processor=other)
    with pytest.raises(StaleCacheError, match="template"):
        build(tmp_path, rows, model=processor)


def test_a_tokenizer_with_the_same_vocabulary_that_splits_text_otherwise_is_another(tmp_path):
    from tokenizers import normalizers

    rows, tokenizer = [chat("A", "B")], models.tokenizer()
    cache = build(tmp_path, rows, model=tokenizer)
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(ModelError, match="way of splitting text"):
        CachedDataset(cache, processor=tokenizer)
    with pytest.raises(StaleCacheError, match="way of splitting text"):
        build(tmp_path, rows, model=tokenizer)


def test_a_processor_whose_tokens_cannot_be_learned_runs_on_every_batch(tmp_path, capsys):
    processor, rows = models.processor("onevision"), conversations(tmp_path, 9, seed=0, sizes=[])
    cache = build(tmp_path, rows, model=processor, quiet=False)
    assert "slow path" in capsys.readouterr().out
    for batch in GpuCachedLoader(cache, batch_size=2, processor=processor, device="cpu"):
        own = [rows[number] for number in batch.sample_ids]
        stock = stock_batch(processor, own, tmp_path, multiple=None)
        torch.testing.assert_close({**batch, "labels": None}, {**stock, "labels": None}, rtol=0, atol=0)
        assert [supervised_text(processor.tokenizer, row) for row in batch["labels"]] == [
            expected_text(row, " ", "<|im_end|>") for row in own
        ]
    for option in [
        {"max_length": 99},
        {"max_pixels": 99},
        {"pack": True},
        {"group_by_length": True},
        {"backend": "dali"},
    ]:
        with pytest.raises(OptionError, match=next(iter(option))):
            GpuCachedLoader(cache, batch_size=2, processor=processor, **option)
    with pytest.raises(ModelError, match="processor="):
        GpuCachedLoader(cache, batch_size=2)
    for batch in GpuCachedLoader(cache, batch_size=1, processor=processor, rank=0, world_size=2):
        assert "pixel_values" in batch
