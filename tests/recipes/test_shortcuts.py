"""A row's IDs are those of the tokenizer's own call, whatever its class adds or its last call left behind."""

import pytest

from gpucache import CachedDataset
from gpucache.recipes.chat.offsets import OffsetTokenizer
from tests.support.data import build
from tests.support.small_templates import PLAIN, TWO
from tests.support.templates import tokenizer_for


def built_ids(folder, tokenizer):
    (item,) = CachedDataset(build(folder, [{"messages": TWO}], model=tokenizer))
    return item["input_ids"].tolist()


def stock_ids(tokenizer):
    return tokenizer.apply_chat_template(TWO, return_dict=False)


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
