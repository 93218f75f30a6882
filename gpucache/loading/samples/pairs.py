"""A cache's records, each read as the two sides of a preference pair."""

from dataclasses import dataclass

import numpy as np

from gpucache._numbers import Ints
from gpucache.loading.samples.cached import CachedSamples
from gpucache.loading.samples.protocol import Fetched
from gpucache.recipes.tasks.cut import Sizes
from gpucache.store.index import IndexView
from gpucache.store.pairs import sides_of
from gpucache.store.records import record_ids


@dataclass(frozen=True)
class PairSamples(CachedSamples):
    def sizes(self, sample_ids: Ints) -> Sizes:
        """A pair is as long as its longer side, and is kept only if both sides are."""
        sides = sides_of(self.view(sample_ids))
        chosen, rejected = self.recipe.cut(sides.chosen).sizes, self.recipe.cut(sides.rejected).sizes
        return chosen._replace(
            length=np.maximum(chosen.length, rejected.length),
            supervised=chosen.supervised + rejected.supervised,
            kept=chosen.kept & rejected.kept,
            cut=chosen.cut | rejected.cut,
        )

    def _read(self, sample_ids: Ints, view: IndexView) -> Fetched:
        sides = sides_of(view)
        chosen_ids, rejected_ids = [], []
        edges = zip(sides.prompt_length.tolist(), sides.chosen.samples["length"].tolist(), strict=True)
        for record, (prompt_end, chosen_end) in zip(
            self.cache.records.read(view.samples), edges, strict=True
        ):
            ids = record_ids(record)
            chosen_ids.append(ids[:chosen_end])
            rejected_ids.append(np.concatenate([ids[:prompt_end], ids[chosen_end:]]))
        chosen = self._samples(sample_ids, sides.chosen, chosen_ids)
        rejected = self.recipe.cut(sides.rejected).apply(rejected_ids)
        pairs = (
            sample._replace(rejected=segment)
            for sample, segment in zip(chosen.unchecked, rejected, strict=True)
        )
        return Fetched(pairs, chosen.check)
