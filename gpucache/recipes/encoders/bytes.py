"""Chats for `--model bytes`, which has no template."""

import json
from collections import Counter
from collections.abc import Sequence

from gpucache.recipes.byte_tokenizer import BOS, EOS, IMAGE, VISION_END, VISION_START, ByteTokenizer
from gpucache.recipes.encoders.protocol import Encoder, Encoding, only_a_prompt
from gpucache.recipes.encoders.turns import TrainOn, all_but, supervised_turns, without_slots
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example, Turn
from gpucache.store.prompts import Prompt
from gpucache.store.settings import Settings


class BytesEncoder(Encoder):
    """Each turn is <bos>, its role, a newline, its content and <eos>. Tools and calls are written as JSON."""

    takes_details = True
    takes_any_length = True

    def __init__(self, tokenizer: ByteTokenizer, train_on: TrainOn) -> None:
        self.processor = tokenizer
        self._train_on = train_on

    def settings(self) -> Settings:
        return {"train_on": self._train_on}

    def encode(self, example: Example, notes: Counter[str]) -> Tokens:
        return self.encode_with_prompt(example, notes).tokens

    def encode_with_prompt(self, example: Example, notes: Counter[str]) -> Encoding:
        ids: list[int] = []
        slots, spans, exempt = [], [], []
        supervised = set(supervised_turns(example, self._train_on))
        if tools := example.variables.get("tools"):
            ids += [BOS, *f"tools\n{json.dumps(tools, ensure_ascii=False)}".encode(), EOS]
        for number, turn in enumerate(example.turns):
            ids += [BOS, *turn.role.encode(), ord("\n")]
            start = len(ids)
            for part in _all_parts(turn):
                if part is None:
                    slots.append(len(ids) + 1)
                    ids += [VISION_START, IMAGE, VISION_END]
                else:
                    ids += part.encode()
            ids.append(EOS)
            if number in supervised:
                spans.append((start, len(ids)))
            elif turn.exempt:
                exempt.append((start, len(ids)))
        start, end = spans[-1]
        prompt = Prompt(start, (), [slot for slot in slots if slot < start], answer=slice(start, end))
        if self._train_on == "all":
            spans = all_but(exempt, len(ids))
        return Encoding(Tokens(ids, without_slots(spans, slots), slots), prompt)

    def encode_question(self, example: Example, notes: Counter[str]) -> Encoding:
        answered = self.encode(example._replace(turns=(*example.turns, Turn("assistant", ()))), notes)
        return only_a_prompt(Tokens(answered.ids[:-1], [], answered.slots))  # without the answer's <eos>


def _all_parts(turn: Turn) -> Sequence[str | None]:
    if not turn.fields:
        return turn.parts
    reasoning = [f"<think>{turn.reasoning}</think>"] if turn.reasoning else []
    calls = [json.dumps(call, ensure_ascii=False) for call in turn.tool_calls]
    return [*reasoning, *turn.parts, *calls]
