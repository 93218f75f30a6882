"""Chats for `--model bytes`, which has no template."""

from gpucache.recipes.byte_tokenizer import BOS, EOS, IMAGE, VISION_END, VISION_START, ByteTokenizer
from gpucache.recipes.encoders.protocol import Encoder
from gpucache.recipes.encoders.turns import TrainOn, supervised_turns, without_slots
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example
from gpucache.store.settings import Settings


class BytesEncoder(Encoder):
    """Each turn is <bos>, its role, a newline, its content and <eos>."""

    def __init__(self, tokenizer: ByteTokenizer, train_on: TrainOn) -> None:
        self.processor = tokenizer
        self._train_on = train_on

    def settings(self) -> Settings:
        return {"train_on": self._train_on}

    def encode(self, example: Example) -> Tokens:
        ids: list[int] = []
        slots, spans = [], []
        supervised = supervised_turns(example, self._train_on)
        for number, turn in enumerate(example.turns):
            ids += [BOS, *turn.role.encode(), ord("\n")]
            start = len(ids)
            for part in turn.parts:
                if part is None:
                    slots.append(len(ids) + 1)
                    ids += [VISION_START, IMAGE, VISION_END]
                else:
                    ids += part.encode()
            ids.append(EOS)
            if number in supervised:
                spans.append((start, len(ids)))
        if self._train_on == "all":
            spans = [(0, len(ids))]
        return Tokens(ids, without_slots(spans, slots), slots)
