"""Recipes as users wrote them against the first release. Never edit them: they must work as they are."""

from dataclasses import dataclass

import numpy as np

from gpucache.recipes import Geometry, Pixels, Recipe, Resize, RowError, Tokens


@dataclass(frozen=True, kw_only=True)
class Plain(Recipe):
    """Only the members that the manual names."""

    name = "plain"

    image_id: int = 300

    def encode(self, example):
        if len(example.images) > 1:
            raise RowError("two images", "remove one")
        slots = [0] * len(example.images)
        ids = [self.image_id] * len(slots) + self.processor.encode(example.turns[-1].text)
        return Tokens(ids, spans=[(1, len(ids))], slots=slots)

    @property
    def pixels(self):
        return Pixels(cell=(16, 16), mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))

    def image_geometry(self, height, width):
        return Geometry(resizes=(Resize(32, 32),), tokens=((self.image_id, 4),))


@dataclass(frozen=True, kw_only=True)
class Elaborate(Plain):
    """Overrides every other member too, each in a way that shows in the batches or the manifest."""

    name = "elaborate"
    limits = ("max_length", "max_pixels")

    max_pixels: int = 48 * 48

    def image_geometry(self, height, width):
        edge = min(int(self.max_pixels**0.5), height) // 16 * 16
        return Geometry(resizes=(Resize(edge, edge),), tokens=((self.image_id, edge // 16),))

    @property
    def smallest_picture(self):
        return 16, 16

    def keeps_all(self, built, safe_length):
        return False

    def measure(self, outline):
        sizes = super().measure(outline)
        return sizes._replace(length=sizes.length + 1, kept=sizes.kept & (outline.samples["length"] % 5 != 0))

    def safe_length(self, outline):
        return super().safe_length(outline) + 100

    def notes(self, outline):
        return {"samples with a picture": len(outline.images)}

    def segment(self, tokens, geometries):
        segment = super().segment(tokens, geometries)
        return segment._replace(ids=np.append(segment.ids, 299), labels=np.append(segment.labels, -100))

    def dummy(self):
        return super().dummy()._replace(attended=True)

    def batch(self, rows, length, target_length):
        batch = super().batch(rows, length, target_length)
        return {**batch, "is_image": (batch["input_ids"] == self.image_id).astype(np.int64)}

    def require_packable(self):
        pass

    def packed_batch(self, rows, length):
        return {**self.batch(rows, length, 0), "samples": [len(row) for row in rows]}

    def canvas(self, cells_per_row):
        shape, starts = super().canvas(cells_per_row)
        return (shape[0], 3 * 16 * 16), starts
