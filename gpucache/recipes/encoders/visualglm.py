"""VisualGLM-6B: one picture, a prompt and an answer."""

from collections import Counter
from typing import Any

from gpucache.errors import ModelError, RowError
from gpucache.recipes.encoders.protocol import Encoder
from gpucache.recipes.encoders.turns import single_exchange
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example


class VisualGlmEncoder(Encoder):
    """`<img>`, the slot, the prompt and [gMASK]; then, supervised, <sop>, the answer and <eop>."""

    def __init__(self, tokenizer: Any) -> None:
        if not _joins_as_chatglm_does(tokenizer):
            raise ModelError(
                "The recipe visualglm needs a tokenizer that joins its inputs as ChatGLM-6B's does: prompt, "
                f"[gMASK], <sop>, answer, <eop>. {type(tokenizer).__name__} does not; use --recipe chat."
            )
        self.processor = tokenizer
        self._opening = self._encode_text("<img>")
        self.tokens_before_image = len(self._opening)

    def encode(self, example: Example, notes: Counter[str]) -> Tokens:
        if len(example.images) != 1:
            raise RowError("not one image", f"visualglm cannot take {len(example.images)}; use --recipe chat")
        prompt, answer = single_exchange(example, "visualglm")
        source = [
            *self._opening,
            self.processor.pad_token_id,
            *self._encode_text(f"</img>问：{prompt}\n答："),
        ]
        ids = self.processor.build_inputs_with_special_tokens(source, self._encode_text(answer))
        after_gmask = len(source) + 1
        return Tokens(ids, spans=[(after_gmask, len(ids))], slots=[self.tokens_before_image])

    def _encode_text(self, text: str) -> list[int]:
        return list(self.processor.encode(text, add_special_tokens=False))


def _joins_as_chatglm_does(tokenizer: Any) -> bool:
    join = getattr(tokenizer, "build_inputs_with_special_tokens", None)
    joined = list(join([11], [12])) if join else []
    if len(joined) != 5:
        return False
    prompt, _gmask, opening, answer, _closing = joined
    return bool(prompt == 11 and opening == tokenizer.bos_token_id and answer == 12)
