"""The Vision seam."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from PIL import Image

from gpucache._numbers import Ints, Size
from gpucache.errors import RowError
from gpucache.recipes.geometry import Geometry, Pixels
from gpucache.recipes.tokens import Segment, Sequences, unsupervised
from gpucache.store.expansions import ExpansionTable

if TYPE_CHECKING:
    import torch

# From a batch's sequences, and each one's prompt and upright pictures, to all of the model's arguments.
BatchProcessor = Callable[[Sequences, Sequence[str | None], Sequence[Sequence[Image.Image]]], dict[str, Any]]


class Finisher(Protocol):
    """Makes a batch's image keys from whole pictures. Several threads call it at once."""

    def works_on_any_device(self) -> bool:
        """False if it needs its pictures on the CPU."""

    def __call__(
        self, pictures: Sequence[Sequence["torch.Tensor"]], geometries: Sequence[Sequence[Geometry]]
    ) -> dict[str, Any]:
        """Both are by sequence. The pictures are upright uint8, channels first."""


class Vision(Protocol):
    """What a model does with pictures. Subclass it as a frozen dataclass, whose fields are its settings.

    It needs `geometry`, and `pixels` if a backend is to decode for it. The calls come in this order:

    1. `geometry`, for each image at build time, and again for each size when planning and reading.
       One that has to learn it gives `expansions_of` a chunk's sizes, and gets them back `with_expansions`.
    2. `for_generation`, for prompts; `serving_too`, in a mixture; `with_processor`, if training names its
       processor; `batch_processor` and `finisher`, for each loader.
    3. `smallest_picture`, and `dummy` with its geometry, for a rank whose batch has no image.
    4. `positions` when packing, and then `complete_batch`, for each batch.
    5. `chains`, `canvas` and `pixels`, to lay that batch's pictures out in one tensor.
    """

    limits: ClassVar[tuple[str, ...]] = ()  # the settings that a loader may change
    knows_lengths: ClassVar[bool] = True  # False leaves the slots as they are, for `batch_processor`
    needs_processor: ClassVar[bool] = False  # in training
    knows_positions: ClassVar[bool] = True  # False if `positions` is right only where a model counts plainly
    image_tokens_may_see_ahead: ClassVar[bool] = False  # in some of the models that it serves

    @property
    def pixels(self) -> Pixels | None:
        """None if no backend resizes for it."""
        return None

    @property
    def tokens_before_slot(self) -> int:
        """Those that belong to the image, and must not end a sequence."""
        return 0

    @property
    def packs_into_one_sequence(self) -> bool:
        """Whether a step's packs must lie end to end, as a batch of one."""
        return False

    @property
    def may_serve_recurrent_models(self) -> bool:
        """Given a pack's boundaries, those raise if they cannot keep its samples apart."""
        return False

    @property
    def smallest_picture(self) -> tuple[int, int]:
        """The height and width that cost the fewest tokens."""
        return 64, 64

    def geometry(self, height: int, width: int) -> Geometry:
        """What becomes of an upright picture of this size. Raise RowError to reject it."""

    def expansions_of(self, sizes: Iterable[Size]) -> ExpansionTable:
        """What the cache must keep for `geometry` to work without the processor."""
        return ExpansionTable.of({})

    def with_expansions(self, table: ExpansionTable) -> "Vision":
        return self

    def serving_too(self, other: Any) -> "Vision":
        """In a mixture, with what another cache's vision of the same settings has learned."""
        return self

    def for_generation(self) -> "Vision":
        return self

    def with_processor(self, processor: Any) -> "Vision":
        return self

    def batch_processor(self, where: str) -> BatchProcessor | None:
        """What makes the whole batch in place of a backend, if anything does. `where` is for messages."""
        return None

    def finisher(self, where: str) -> Finisher | None:
        """What takes the place of `pixels`, if anything does."""
        return None

    def dummy(self, geometry: Geometry) -> Segment:
        """The tokens of an image that makes the vision tower run, and that no real token sees."""
        return dummy_of(geometry)

    def positions(self, segment: Segment) -> Ints:
        """The segment's position IDs, along the last axis."""
        return np.arange(len(segment.ids))

    def complete_batch(self, batch: dict[str, Any], sequences: Sequences) -> dict[str, Any]:
        """The task's batch, with the model's other keys but for the pixels."""
        return batch

    def chains(self, geometry: Geometry) -> Sequence[Geometry]:
        """The geometry in parts, if several of its resizes start from the original. Each is decoded apart."""
        return (geometry,)

    def canvas(self, cells_per_sequence: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        """The pixel tensor's shape, and the cell at which each sequence's images begin."""
        assert self.pixels is not None
        return consecutive_cells(cells_per_sequence, (3, *self.pixels.cell))


def consecutive_cells(
    cells_per_sequence: Sequence[int], cell_shape: tuple[int, ...]
) -> tuple[tuple[int, ...], list[int]]:
    *starts, total = itertools.accumulate(cells_per_sequence, initial=0)
    return (total, *cell_shape), starts


def dummy_of(geometry: Geometry) -> Segment:
    return unsupervised(geometry.ids, [geometry], attended=False)


def unexpected_image() -> RowError:
    return RowError("unexpected image", "this model takes no images; use a vision-language model")
