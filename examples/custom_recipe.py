"""A recipe of your own: a captioner that sees a 96 x 96 picture as 9 tokens, and then writes the caption."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from gpucache import GpuCachedLoader, build_cache
from gpucache.bench.photos import generated, write_dataset
from gpucache.recipes import Example, Geometry, Pixels, Recipe, Resize, RowError, Tokens


@dataclass(frozen=True, kw_only=True)
class Captioner(Recipe):
    name = "captioner"

    image_id: int = 300
    size: int = 96

    def encode(self, example: Example) -> Tokens:
        if len(example.images) != 1:
            raise RowError("not one image", "a caption needs exactly one; remove the row")
        caption = self.processor.encode(example.turns[-1].text)
        return Tokens([self.image_id, *caption], spans=[(1, 1 + len(caption))], slots=[0])

    @property
    def pixels(self) -> Pixels:
        return Pixels(cell=(self.size, self.size), mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))

    def image_geometry(self, height: int, width: int) -> Geometry:
        return Geometry(resizes=(Resize(self.size, self.size),), tokens=((self.image_id, 9),))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        data = write_dataset(Path(folder), generated(4), 8)
        cache = build_cache(data, out=Path(folder, "cache"), model="bytes", recipe=Captioner())
        for batch in GpuCachedLoader(cache, batch_size=4, recipe=Captioner()):
            print({key: tuple(value.shape) for key, value in batch.items()})
