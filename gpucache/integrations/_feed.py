"""What a Trainer takes for its training loader."""

import itertools
from collections.abc import Iterator

from gpucache.loading.batch import Batch
from gpucache.loading.loader import GpuCachedLoader


class Feed:
    """The loader's epochs as one stream, cut into passes of equal length.

    Trainer assumes that every epoch has as many steps, and with packing they differ by a few. Here what one
    pass leaves over opens the next, where Trainer alone would drop it.
    """

    def __init__(self, loader: GpuCachedLoader) -> None:
        self.loader = loader
        self.dataset = loader.dataset
        self.positioned = False
        self._steps = len(loader)
        self._skipped = 0
        self._stream = itertools.chain.from_iterable(itertools.repeat(loader))

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Batch]:
        steps = self._steps - self._skipped
        self._skipped = 0
        self.positioned = True
        return itertools.islice(self._stream, steps)

    def set_epoch(self, epoch: int) -> None:
        if not self.positioned:
            self.loader.set_epoch(epoch)

    def after(self, batches: int) -> "Feed":
        """The saved state has already moved the loader, so this only shortens the pass."""
        self._skipped = batches
        return self
