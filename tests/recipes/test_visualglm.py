import json

import pytest
import torch

from gpucache import GpuCachedLoader, ModelError, OptionError
from gpucache._versions import transformers_version
from gpucache.recipes.byte_tokenizer import ByteTokenizer
from tests.support.data import build, contents, rejections, save_picture
from tests.support.visualglm import GlmLikeTokenizer, reference_tokens


def rows_of_every_length(folder):
    name = save_picture(folder / "a.jpg")
    lengths = [(prompt, label) for prompt in range(24) for label in (1, 9, 10, 11, 300)]
    return [{"img": name, "prompt": "p" * prompt, "label": "答" * label} for prompt, label in lengths]


@pytest.mark.parametrize("tokenizer", [GlmLikeTokenizer(), ByteTokenizer()], ids=["glm", "bytes"])
@pytest.mark.parametrize(("source", "target"), [(64, 256), (50, 13), (39, 3), (200, 1000)])
def test_tokens_and_labels_equal_the_plain_layout(tmp_path, tokenizer, source, target):
    rows = rows_of_every_length(tmp_path)
    cache = build(tmp_path, rows, model=tokenizer)
    limits = {"max_source_length": source, "max_target_length": target}
    (batch,) = GpuCachedLoader(cache, batch_size=len(rows), shuffle=False, device="cpu", **limits)
    ids, labels = zip(*(reference_tokens(row, tokenizer, source, target) for row in rows), strict=True)
    assert batch.keys() == {"image", "input_ids", "labels", "pre_image"}
    assert batch["input_ids"].tolist() == list(ids)
    assert batch["labels"].tolist() == list(labels)
    assert batch["input_ids"].dtype == batch["labels"].dtype == torch.int64
    assert batch["pre_image"] == len(tokenizer.encode("<img>", add_special_tokens=False))
    assert batch.num_tokens == (batch["labels"] != -100).sum()


def test_prompts_that_lose_their_closing_are_counted(tmp_path, capsys):
    rows, tokenizer = rows_of_every_length(tmp_path), GlmLikeTokenizer()
    build(tmp_path, rows, model=tokenizer, quiet=False)
    whole = [reference_tokens(row, tokenizer, 999)[0].index(tokenizer.gmask_token_id) for row in rows]
    assert f"{sum(length > 63 for length in whole)} prompts that lose" in capsys.readouterr().out


def test_limits_that_do_not_apply_or_would_cut_the_image_are_refused(visualglm_cache):
    for option, value in [
        ("max_length", 99),
        ("max_pixels", 9999),
        ("max_source_length", 37),
        ("max_target_length", 2),
    ]:
        with pytest.raises(OptionError, match=option):
            GpuCachedLoader(visualglm_cache, batch_size=1, **{option: value})


def test_rows_that_the_layout_cannot_hold_are_rejected(tmp_path):
    name = save_picture(tmp_path / "a.jpg")
    rows = [{"img": images, "prompt": "p", "label": "l"} for images in (name, None, [name, name])]
    cache = build(tmp_path, rows, max_rejected=1)
    assert [(each["row"], "--recipe chat" in each["reason"]) for each in rejections(cache)] == [
        (2, True),
        (3, True),
    ]


def test_a_tokenizer_of_another_shape_is_refused(tmp_path):
    class Other(GlmLikeTokenizer):
        def build_inputs_with_special_tokens(self, first, second=None):
            return [1, *first, 2, *second, 2]

    with pytest.raises(ModelError, match="ChatGLM"):
        build(tmp_path, rows_of_every_length(tmp_path), model=Other())


REMOTE_TOKENIZER = """
from transformers import PreTrainedTokenizer

class ChatGLMTokenizer(PreTrainedTokenizer):
    vocab_size = 70000

    def __init__(self, **options):
        super().__init__(**{**options, "pad_token": "\\x03", "bos_token": "\\x04", "eos_token": "\\x05"})

    def get_vocab(self):
        return {chr(number): number for number in range(128)}

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return ord(token)

    def _convert_id_to_token(self, number):
        return chr(number)

    def build_inputs_with_special_tokens(self, first, second=None):
        return [*first, 6, 4, *([] if second is None else [*second, 5])]
"""


# As in ChatGLM-6B's, the vocabulary exists only after the base class has been initialised.
LATE_VOCABULARY = """
    def __init__(self, **options):
        super().__init__(**{**options, "pad_token": "\\x03", "bos_token": "\\x04", "eos_token": "\\x05"})
        self.pieces = 128

    def get_vocab(self):
        return {chr(number): number for number in range(self.pieces)}
"""


def remote_tokenizer(folder, code):
    folder.mkdir()
    (folder / "tokenization_glm.py").write_text(code)
    mapping = {"AutoTokenizer": ["tokenization_glm.ChatGLMTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "ChatGLMTokenizer", "auto_map": mapping})
    )
    return folder


def test_chatglms_tokenizer_loads_on_its_own_stack_and_names_the_cause_on_a_newer_one(tmp_path):
    options = {"model": remote_tokenizer(tmp_path / "late", REMOTE_TOKENIZER + LATE_VOCABULARY)}
    rows = rows_of_every_length(tmp_path)[:2]
    if transformers_version() <= (4, 33):
        assert len(contents(build(tmp_path, rows, trust_remote_code=True, **options))) == 2
        return
    with pytest.raises(ModelError, match=r"needs transformers 4\.33 or older.*STACK=visualglm") as raised:
        build(tmp_path, rows, trust_remote_code=True, **options)
    assert "Check the name" not in str(raised.value)
    with pytest.raises(ModelError, match="Check the name"):
        build(tmp_path, rows, model=tmp_path / "absent")


def test_a_tokenizer_in_remote_code_runs_only_when_trusted(tmp_path):
    import transformers

    folder = remote_tokenizer(tmp_path / "glm", REMOTE_TOKENIZER)
    rows = rows_of_every_length(tmp_path)[::7]
    with pytest.raises(ModelError, match="--trust-remote-code"):
        build(tmp_path, rows, model=folder)
    cache = build(tmp_path, rows, model=folder, trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    (batch,) = GpuCachedLoader(cache, batch_size=99, shuffle=False, processor=tokenizer)
    assert batch["input_ids"].tolist() == [reference_tokens(row, tokenizer)[0] for row in rows]
