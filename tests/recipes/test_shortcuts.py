"""A row's IDs are those of the stock calls, whatever a class adds to them or an earlier call left behind."""

import pytest
from transformers import tokenization_utils_base

from gpucache import CachedDataset, DataError
from gpucache.recipes.chat.offsets import OffsetTokenizer
from gpucache.recipes.chat.renderer import Renderer
from gpucache.sources.example import Turn
from tests.support.data import build
from tests.support.small_templates import PLAIN, TWO
from tests.support.templates import assistant, tokenizer_for, user


def built_ids(folder, tokenizer, conversations=(TWO,)):
    cache = build(folder, [{"messages": messages} for messages in conversations], model=tokenizer, workers=1)
    return [item["input_ids"].tolist() for item in CachedDataset(cache)]


def stock_ids(tokenizer, conversations=(TWO,)):
    return [tokenizer.apply_chat_template(messages, return_dict=False) for messages in conversations]


@pytest.mark.parametrize(
    "options",
    [
        {"truncation": True, "max_length": 5},
        {"padding": "max_length", "max_length": 200},
        {"split_special_tokens": True},
    ],
    ids=str,
)
def test_the_options_of_an_earlier_call_do_not_linger(options):
    tokenizer = tokenizer_for(PLAIN)
    text = tokenizer.apply_chat_template(TWO, tokenize=False)
    expected = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ours = OffsetTokenizer(tokenizer)
    assert tokenizer(text, **options)["input_ids"] != expected["input_ids"]
    for _ in range(2):
        assert ours.tokenise(text, add_special_tokens=False) == (
            expected["input_ids"],
            expected["offset_mapping"],
        )


def test_a_tokenizer_with_a_call_of_its_own_is_asked(tmp_path):
    tokenizer = tokenizer_for(PLAIN)
    usual = stock_ids(tokenizer)

    class Shouting(type(tokenizer)):
        def __call__(self, text, **options):
            return super().__call__(text.replace("Snow", "SNOW"), **options)

    tokenizer.__class__ = Shouting
    assert built_ids(tmp_path, tokenizer) == stock_ids(tokenizer) != usual


def exchanges(*questions):
    return [[user(question), assistant("White.")] for question in questions]


def test_only_the_first_conversation_of_a_shape_takes_the_stock_call(monkeypatch):
    tokenizer = tokenizer_for("{{ eos_token }}{{ tools is none }}{{ style }}" + PLAIN)
    renderer = Renderer(tokenizer, {"style": "terse"})
    expected = tokenizer.apply_chat_template(*exchanges("Snow?"), tokenize=False, style="terse")
    renderer.render([Turn("user", ("Grass?",)), Turn("assistant", ("Green.",))], {})
    monkeypatch.delattr(tokenization_utils_base, "render_jinja_template")
    assert renderer.render([Turn("user", ("Snow?",)), Turn("assistant", ("White.",))], {}) == expected


def test_a_variable_that_only_the_stock_call_gives_reaches_every_row(tmp_path, monkeypatch):
    usual = tokenization_utils_base.render_jinja_template
    monkeypatch.setattr(
        tokenization_utils_base, "render_jinja_template", lambda **given: usual(**given, greeting="Hello.")
    )
    tokenizer, conversations = tokenizer_for("{{ greeting }}" + PLAIN), exchanges("Grass?", "Snow?")
    assert built_ids(tmp_path, tokenizer, conversations) == stock_ids(tokenizer, conversations)


def test_a_tokenizer_that_applies_its_template_in_its_own_way_is_asked():
    tokenizer = tokenizer_for(PLAIN)

    class Polite(type(tokenizer)):
        def apply_chat_template(self, messages, **options):
            if messages[0]["content"].startswith("Snow"):
                messages = [{"role": "system", "content": "Be warm."}, *messages]
            return super().apply_chat_template(messages, **options)

    tokenizer.__class__ = Polite
    renderer = Renderer(tokenizer, {})
    for question in ("Grass?", "Snow?"):
        text = renderer.render([Turn("user", (question,)), Turn("assistant", ("White.",))], {})
        assert text == tokenizer.apply_chat_template(*exchanges(question), tokenize=False)


def test_a_later_row_that_the_template_refuses_is_named(tmp_path):
    jinja = "{{ raise_exception('No snow') if 'Snow' in messages[0].content }}" + PLAIN
    with pytest.raises(DataError, match=r"refused by the chat template.*row 2: No snow"):
        built_ids(tmp_path, tokenizer_for(jinja), exchanges("Grass?", "Snow?"))
