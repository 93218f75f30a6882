"""What sources that hold some of another's samples have in common."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from gpucache._numbers import Ints
from gpucache.loading.samples.protocol import Change, Read, Row, SampleSource
from gpucache.recipes.tasks.cut import Sizes


@dataclass(frozen=True)
class SubsetOf(SampleSource):
    """The IDs stay those of the whole. Give `about`, `len`, `draw` and `with_limits`."""

    whole: SampleSource

    @property
    def id_count(self) -> int:
        return self.whole.id_count

    def split_groups(self, sample_ids: Ints) -> Ints:
        return self.whole.split_groups(sample_ids)

    def sizes(self, sample_ids: Ints) -> Sizes:
        return self.whole.sizes(sample_ids)

    def with_processor(self, processor: Any) -> SampleSource:
        return dataclasses.replace(self, whole=self.whole.with_processor(processor))

    def changed(self, change: Change) -> SampleSource:
        return dataclasses.replace(self, whole=self.whole.changed(change))

    def largest_usual_pixels(self) -> int:
        return self.whole.largest_usual_pixels()

    def locate(self, sample_ids: Ints) -> Read:
        return self.whole.locate(sample_ids)

    def rows(self, sample_ids: Ints) -> list[list[Row]]:
        return self.whole.rows(sample_ids)
