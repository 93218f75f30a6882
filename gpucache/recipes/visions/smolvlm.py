"""SmolVLM and Idefics3: square tiles by rows, then a view of the whole picture."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpucache.recipes.encoders.template import TrainOn
from gpucache.recipes.geometry import Geometry, Pixels, Resize
from gpucache.recipes.visions.family import VisionChat, colour_settings, edge

_LONGEST_EDGE_ALLOWED = 4096
_AROUND, _IMAGE, _GLOBAL = "<fake_token_around_image>", "<image>", "<global-img>"


@dataclass(frozen=True, kw_only=True)
class SmolVlm(VisionChat):
    name = "chat/smolvlm"
    processors = ("Idefics3Processor", "SmolVLMProcessor")

    longest_edge: int
    tile: int
    split: bool
    tile_tokens: int
    grids: dict[str, list[int]]  # "ROWSxCOLUMNS" to its token IDs, with one image token for each tile

    @classmethod
    def from_processor(cls, processor: Any, train_on: TrainOn) -> "SmolVlm | None":
        images, tokenizer = processor.image_processor, processor.tokenizer
        colours = colour_settings(images, ("Idefics3ImageProcessor", "SmolVLMImageProcessor"))
        if colours is None or not images.do_pad or not edge(images.size, "longest_edge"):
            return None
        longest_edge, tile = edge(images.size, "longest_edge"), edge(images.max_image_size, "longest_edge")
        most = (
            math.ceil(min(longest_edge + 1, _LONGEST_EDGE_ALLOWED) / tile) if images.do_image_splitting else 0
        )
        grids = [(0, 0), *itertools.product(range(1, most + 1), repeat=2)]
        image_id = tokenizer.convert_tokens_to_ids(_IMAGE)
        return cls(
            **cls.common_fields(processor, train_on, image_id=image_id, reserved=(_AROUND, _IMAGE, _GLOBAL)),
            **colours,
            image_id=image_id,
            longest_edge=longest_edge,
            tile=tile,
            split=bool(images.do_image_splitting),
            tile_tokens=processor.image_seq_len,
            # A grid's text begins and ends with a special token, so it is tokenised alike in any context.
            grids={
                f"{r}x{c}": tokenizer.encode(_grid_text(r, c), add_special_tokens=False) for r, c in grids
            },
        )

    @functools.cached_property
    def pixels(self) -> Pixels:
        return self.cut_into((self.tile, self.tile), mask_key="pixel_attention_mask")

    @property
    def smallest_picture(self) -> tuple[int, int]:
        return 1, self.longest_edge

    def image_geometry(self, height: int, width: int) -> Geometry:
        scaled = self._scaled(height, width)
        whole = Resize(self.tile, self.tile)
        tiles = self._stretched_to_tiles(*scaled[:2]) if self.split else whole
        if tiles == whole:
            return Geometry((scaled, whole), self._runs(0, 0))
        # After a large enlargement the stretch loses nothing, so one resize does the work of two.
        direct = scaled.height >= 2 * height and scaled.width >= 2 * width
        resizes = (tiles, whole) if direct else (scaled, tiles, whole)
        return Geometry(resizes, self._runs(tiles.height // self.tile, tiles.width // self.tile), outputs=2)

    def _scaled(self, height: int, width: int) -> Resize:
        """The long edge goes to `longest_edge`, and the short one to an even number."""
        short = _short_edge(self.longest_edge, height, width)
        short = max(1, short + short % 2)
        height, width = (short, self.longest_edge) if width >= height else (self.longest_edge, short)
        if max(height, width) <= _LONGEST_EDGE_ALLOWED:
            return Resize(height, width)
        short = max(1, _short_edge(_LONGEST_EDGE_ALLOWED, height, width))
        return (
            Resize(short, _LONGEST_EDGE_ALLOWED) if width >= height else Resize(_LONGEST_EDGE_ALLOWED, short)
        )

    def _stretched_to_tiles(self, height: int, width: int) -> Resize:
        long = math.ceil(max(height, width) / self.tile) * self.tile
        short = max(1, math.ceil(_short_edge(long, height, width) / self.tile)) * self.tile
        return Resize(short, long) if width >= height else Resize(long, short)

    def _runs(self, rows: int, columns: int) -> tuple[tuple[int, int], ...]:
        return self._runs_by_grid[f"{rows}x{columns}"]

    @functools.cached_property
    def _runs_by_grid(self) -> dict[str, tuple[tuple[int, int], ...]]:
        return {
            grid: tuple((token, self.tile_tokens if token == self.image_id else 1) for token in ids)
            for grid, ids in self.grids.items()
        }

    def canvas(self, cells_per_row: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        rows, most = len(cells_per_row), max(cells_per_row)
        return (rows, most, 3, self.tile, self.tile), [row * most for row in range(rows)]


def _short_edge(long_edge: int, height: int, width: int) -> int:
    # In floating point and in this order, because the stock processor's rounding is part of the contract.
    ratio = width / height
    return int(long_edge / ratio) if width >= height else int(long_edge * ratio)


def _grid_text(rows: int, columns: int) -> str:
    lines = [
        "".join(f"{_AROUND}<row_{row}_col_{column}>{_IMAGE}" for column in range(1, columns + 1)) + "\n"
        for row in range(1, rows + 1)
    ]
    return "".join(lines) + "\n" * bool(lines) + _AROUND + _GLOBAL + _IMAGE + _AROUND
