"""The Backend seam."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gpucache.decode.jobs import EncodedImage
from gpucache.decode.stream import SideStream
from gpucache.decode.views import Pictures
from gpucache.recipes.geometry import Filter

RunImages = Sequence[EncodedImage]  # which share their view sizes and their orientation
Views = Sequence[Pictures]  # a run's, for each of `view_sizes()`, and not yet turned upright


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    filter: Filter
    stream: SideStream
    threads: int
    largest_pixels: int  # all but rare pictures are this small, so no memory need be kept for larger ones


class Backend(Protocol):
    """Decodes images, and resizes them to every size that their geometry asks for.

    It is made from `BackendOptions`, cheaply: whatever takes time or memory waits for the first `decode`.
    Then, for each batch:

    1. `accepts` is asked of each image. The `cpu` backend gets those that are refused.
    2. `decode` gets the others, on a background thread with the side stream active.

    `close` comes when no `decode` is running. A later `decode` must still work.
    """

    @property
    def name(self) -> str: ...

    @property
    def serial(self) -> bool:
        """True to get whole batches' runs in a call, on one thread. False to get one run a call, on many."""

    def accepts(self, image: EncodedImage) -> bool: ...

    def decode(self, runs: Sequence[RunImages]) -> list[Views]:
        """The caller may keep the views. Tensors among them are ready in the order of the side stream."""

    def close(self) -> None:
        """Give memory back."""
