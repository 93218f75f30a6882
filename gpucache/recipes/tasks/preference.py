"""Preference pairs: each side is cut and padded as a supervised sample is."""

from dataclasses import dataclass, field

from gpucache.errors import OptionError
from gpucache.recipes.tasks.protocol import Packing
from gpucache.recipes.tasks.supervised import Supervised
from gpucache.recipes.visions.protocol import Vision


@dataclass(frozen=True, kw_only=True)
class Preference(Supervised):
    gives = "pairs"
    reads = "pairs"
    counts_sequences = True
    answers = 2

    pairs: bool  # always true. Among a cache's settings, it tells this task from its base
    fills_last_step: bool = field(default=True, compare=False)

    def keeps_all(self, safe_length: int | None) -> bool:
        return self.max_length is None

    def packing(self, vision: Vision) -> Packing:
        raise OptionError("pack=True does not apply to preference pairs. Use group_by_length=True.")

    def doubt_about_packing(self) -> None:
        return None
