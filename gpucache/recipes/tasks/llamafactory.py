"""How LLaMA-Factory's pretraining blocks differ from ours."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpucache.recipes.expansion import Expansion
from gpucache.recipes.tasks.cut import Cut, Sizes
from gpucache.recipes.tasks.pretraining import Pretraining
from gpucache.recipes.tasks.protocol import Turns
from gpucache.recipes.tokens import IGNORE, Segment, StoredIds, Tokens


@dataclass(frozen=True, kw_only=True)
class FactoryPretraining(Pretraining):
    first_id: int | None  # overwrites each block's first token
    unlabelled_id: int  # its collator hides the pad token from the loss, even where it is the end token

    def records(self, tokens: Tokens, turns: Turns) -> list[tuple[Tokens, Turns]]:
        """Of a row's turns, only the one after the system prompt and the tools is its document."""
        pieces = super().records(tokens, turns[2:3])
        return pieces if len(pieces) > 1 else [(tokens, turns)]

    def cut(self, samples: Expansion) -> Cut:
        return _Retouched(super().cut(samples), self)


@dataclass(frozen=True)
class _Retouched:
    cut: Cut
    task: FactoryPretraining

    @property
    def sizes(self) -> Sizes:
        return self.cut.sizes

    def apply(self, stored: Sequence[StoredIds]) -> list[Segment]:
        blocks = self.cut.apply(stored)
        for block in blocks:
            if self.task.first_id is not None:
                block.ids[0] = block.labels[0] = self.task.first_id
            block.labels[block.ids == self.task.unlabelled_id] = IGNORE
        return blocks
