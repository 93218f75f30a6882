"""Numbers the sets of samples that shared images join, which a split must keep on one side."""

from pathlib import Path

import numpy as np

from gpucache._numbers import Ints
from gpucache.store.files import new_path
from gpucache.store.index import scan


class Groups:
    """A union-find over the images, in a file. All calls of `join` come before the first of `number`."""

    def __init__(self, folder: Path, images: int) -> None:
        path = new_path(folder, "scratch", "tmp")
        # Written out, because a sparse file that meets a full disk kills the process.
        with path.open("wb") as stream:
            for numbers in scan(images + 1):
                stream.write(np.stack([numbers, np.full_like(numbers, -1)], axis=1).tobytes())
        table = np.memmap(path, np.int64, "r+", shape=(images + 1, 2))
        path.unlink()
        self._parent, self._group = table[:, 0], table[:, 1]
        self._count = 0

    def join(self, images: Ints, owners: Ints) -> None:
        """Join the images that have the same owner. `owners` is sorted."""
        together = np.flatnonzero(owners[1:] == owners[:-1])
        left, right = images[together], images[together + 1]
        while len(left):
            left, right = self._roots(left), self._roots(right)
            left, right = left[left != right], right[left != right]
            np.minimum.at(self._parent, np.maximum(left, right), np.minimum(left, right))

    def number(self, first_images: Ints) -> Ints:
        """The groups of the next samples, from each one's first image, or -1 where it has none."""
        pictured = np.flatnonzero(first_images >= 0)
        roots = self._roots(first_images[pictured])
        distinct, first = np.unique(roots, return_index=True)
        unseen = self._group[distinct] < 0
        founds = first_images < 0
        founds[pictured[first[unseen]]] = True
        groups = self._count + founds.cumsum() - 1
        self._count += int(founds.sum())
        self._group[distinct[unseen]] = groups[pictured[first[unseen]]]
        groups[pictured] = self._group[roots]
        return np.asarray(groups)

    def _roots(self, images: Ints) -> Ints:
        while True:
            parents = self._parent[images]
            grandparents = self._parent[parents]
            if (parents == grandparents).all():
                return np.asarray(parents)
            self._parent[images] = grandparents
