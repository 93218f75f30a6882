"""SmolVLM and Idefics3: square tiles, line by line, and then a view of the whole picture."""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpucache._numbers import ceil_div
from gpucache.recipes.geometry import Geometry, Pixels, Resize
from gpucache.recipes.processors import size_entry
from gpucache.recipes.visions.family import Family, colour_settings

_LONGEST_EDGE_ALLOWED = 4096
_AROUND, _IMAGE, _GLOBAL = "<fake_token_around_image>", "<image>", "<global-img>"
_UNSPLIT = "0x0"
_TILE_TOKEN = re.compile(r"<row_\d+_col_\d+>")


@dataclass(frozen=True, kw_only=True)
class SmolVlm(Family):
    name = "smolvlm"
    processors = ("Idefics3Processor", "SmolVLMProcessor")

    longest_edge: int
    tile: int
    split: bool
    tile_tokens: int
    grids: dict[str, list[int]]  # "DOWNxACROSS" to its token IDs, with one image token for each tile

    @classmethod
    def from_processor(cls, processor: Any) -> "SmolVlm | None":
        images, tokenizer = processor.image_processor, processor.tokenizer
        colours = colour_settings(images, ("Idefics3ImageProcessor", "SmolVLMImageProcessor"))
        if colours is None or not images.do_pad or not size_entry(images.size, "longest_edge"):
            return None
        longest_edge = size_entry(images.size, "longest_edge")
        tile = size_entry(images.max_image_size, "longest_edge")
        grids = [(0, 0)]
        if images.do_image_splitting:
            # One more pixel, because the short edge is rounded up to an even number.
            most_tiles = ceil_div(min(longest_edge + 1, _LONGEST_EDGE_ALLOWED), tile)
            grids += itertools.product(range(1, most_tiles + 1), range(1, most_tiles + 1))
        return cls(
            **colours,
            image_id=tokenizer.convert_tokens_to_ids(_IMAGE),
            longest_edge=longest_edge,
            tile=tile,
            split=bool(images.do_image_splitting),
            tile_tokens=processor.image_seq_len,
            # A grid's text begins and ends with a special token, so it is tokenised alike in any context.
            grids={
                f"{down}x{across}": tokenizer.encode(_grid_text(down, across), add_special_tokens=False)
                for down, across in grids
            },
        )

    @staticmethod
    def reserved_tokens(processor: Any) -> tuple[str, ...]:
        added = processor.tokenizer.get_added_vocab()
        return _AROUND, _IMAGE, _GLOBAL, *(token for token in added if _TILE_TOKEN.fullmatch(token))

    @functools.cached_property
    def pixels(self) -> Pixels:
        return self.cut_into((self.tile, self.tile), mask_key="pixel_attention_mask")

    @property
    def smallest_picture(self) -> tuple[int, int]:
        return 1, self.longest_edge

    def geometry(self, height: int, width: int) -> Geometry:
        scaled = self._scaled(height, width)
        whole = Resize(self.tile, self.tile)
        tiles = self._stretched_to_tiles(scaled) if self.split else whole
        if tiles == whole:
            return Geometry(resizes=(scaled, whole), tokens=self._tokens_by_grid[_UNSPLIT])
        tokens = self._tokens_by_grid[f"{tiles.height // self.tile}x{tiles.width // self.tile}"]
        # After a large enlargement the stretch loses nothing, so one resize does the work of two.
        if scaled.height >= 2 * height and scaled.width >= 2 * width:
            return Geometry(resizes=(tiles, whole), tokens=tokens, outputs=2)
        return Geometry(resizes=(scaled, tiles, whole), tokens=tokens, outputs=2)

    def canvas(self, cells_per_sequence: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        """Every sequence has room for as many tiles as the fullest."""
        sequences, most_tiles = len(cells_per_sequence), max(cells_per_sequence)
        starts = [number * most_tiles for number in range(sequences)]
        return (sequences, most_tiles, 3, self.tile, self.tile), starts

    def _scaled(self, height: int, width: int) -> Resize:
        """The long edge goes to `longest_edge`, and the short one to an even number."""
        short = _short_edge(self.longest_edge, height, width)
        scaled = _oriented(self.longest_edge, max(1, short + short % 2), like=(height, width))
        if max(scaled.size) <= _LONGEST_EDGE_ALLOWED:
            return scaled
        short = max(1, _short_edge(_LONGEST_EDGE_ALLOWED, *scaled.size))
        return _oriented(_LONGEST_EDGE_ALLOWED, short, like=scaled.size)

    def _stretched_to_tiles(self, scaled: Resize) -> Resize:
        long = math.ceil(max(scaled.size) / self.tile) * self.tile
        short = max(1, math.ceil(_short_edge(long, *scaled.size) / self.tile)) * self.tile
        return _oriented(long, short, like=scaled.size)

    @functools.cached_property
    def _tokens_by_grid(self) -> dict[str, tuple[tuple[int, int], ...]]:
        return {
            grid: tuple((token, self.tile_tokens if token == self.image_id else 1) for token in ids)
            for grid, ids in self.grids.items()
        }


def _oriented(long: int, short: int, *, like: tuple[int, int]) -> Resize:
    height, width = like
    return Resize(short, long) if width >= height else Resize(long, short)


def _short_edge(long_edge: int, height: int, width: int) -> int:
    # In floating point and in this order, because the stock processor's rounding is part of the contract.
    ratio = width / height
    return int(long_edge / ratio) if width >= height else int(long_edge * ratio)


def _grid_text(down: int, across: int) -> str:
    text = ""
    for line in range(1, down + 1):
        for column in range(1, across + 1):
            text += f"{_AROUND}<row_{line}_col_{column}>{_IMAGE}"
        text += "\n"
    if text:
        text += "\n"
    return text + _AROUND + _GLOBAL + _IMAGE + _AROUND
