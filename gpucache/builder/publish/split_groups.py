"""Finds the sets of samples that shared images join, which a split must keep on one side."""

from pathlib import Path

import numpy as np

from gpucache._numbers import Ints
from gpucache.builder.numbering import Numbering
from gpucache.store.files import new_path
from gpucache.store.index import scan
from gpucache.store.parts import Hashes

NO_IMAGE = -1
_UNREAD = np.iinfo(np.int64).max  # the key of an image that was not read
_UNNUMBERED = -1


class SplitGroups:
    """A union-find over the images, in a file. All joins come before the first call of `number` or `key`.

    Each image has a parent with a number no higher than its own. The images of one group lead to one root.
    """

    def __init__(self, folder: Path, images: int) -> None:
        count = images + 1  # an empty file cannot be mapped
        path = new_path(folder, "scratch", "tmp")
        # Written out, because a sparse file that meets a full disk kills the process.
        with path.open("wb") as stream:
            for numbers in scan(count):
                unnumbered = np.full_like(numbers, _UNNUMBERED)
                stream.write(np.stack([numbers, unnumbered, unnumbered], axis=1).tobytes())
        table = np.asarray(np.memmap(path, np.int64, "r+", shape=(count, 3)))
        path.unlink()
        self._parent = table[:, 0]
        self._group_of_root = table[:, 1]
        self._first_with_content = table[:, 2]
        self._contents = Numbering(folder)
        self._count = 0

    def join(self, images: Ints, owners: Ints) -> None:
        """Join the images that have the same owner. `owners` is sorted."""
        neighbours = np.flatnonzero(owners[1:] == owners[:-1])
        self._join_pairs(images[neighbours], images[neighbours + 1])

    def note_contents(self, first_image: int, hashes: Hashes) -> None:
        """Of consecutive images. Copies of a picture under several names are joined."""
        if not len(hashes):
            return
        images, keys, was_read = first_image + np.arange(len(hashes)), hashes.view("<i8"), hashes != 0
        self._group_of_root[images] = np.where(was_read, keys, _UNREAD)
        images = images[was_read]
        contents, is_first = self._contents.number(keys[was_read])
        self._first_with_content[contents[is_first]] = images[is_first]
        self._join_pairs(self._first_with_content[contents[~is_first]], images[~is_first])

    def find_keys(self) -> None:
        """After the last `join` and `note_contents`, each root takes the least hash in its group."""
        for images in scan(len(self._parent)):
            members = images[self._parent[images] != images]
            np.minimum.at(self._group_of_root, self._roots(members), self._group_of_root[members])

    def key(self, first_images: Ints, text_hashes: Ints) -> Ints:
        """The least hash among the images of each sample's group, or else its text's. No order matters."""
        keys = text_hashes.copy()
        has_image = first_images != NO_IMAGE
        keys[has_image] = self._group_of_root[self._roots(first_images[has_image])]
        return keys

    def _join_pairs(self, left: Ints, right: Ints) -> None:
        # A root that is in several pairs gets only one parent in a round, so pairs may need several rounds.
        while len(left):
            left, right = self._roots(left), self._roots(right)
            apart = left != right
            left, right = left[apart], right[apart]
            np.minimum.at(self._parent, np.maximum(left, right), np.minimum(left, right))

    def number(self, first_images: Ints) -> Ints:
        """The groups of the next samples, from each one's first image or NO_IMAGE.

        As in format 1, groups are numbered by first appearance. A sample opens a group if it has no image, or
        if it is the first to reach a root that has no number yet. A running count of those samples gives the
        new numbers, and every sample with an image then takes its root's.
        """
        with_image = np.flatnonzero(first_images != NO_IMAGE)
        roots = self._roots(first_images[with_image])
        distinct_roots, first_reached = np.unique(roots, return_index=True)
        is_new = self._group_of_root[distinct_roots] == _UNNUMBERED
        first_at_new_root = with_image[first_reached[is_new]]

        opens_group = first_images == NO_IMAGE
        opens_group[first_at_new_root] = True
        groups = self._count + opens_group.cumsum() - 1
        self._count += int(opens_group.sum())

        self._group_of_root[distinct_roots[is_new]] = groups[first_at_new_root]
        groups[with_image] = self._group_of_root[roots]
        return np.asarray(groups)

    def _roots(self, images: Ints) -> Ints:
        """Shortens the paths on its way."""
        while True:
            parents = self._parent[images]
            grandparents = self._parent[parents]
            if (parents == grandparents).all():
                return np.asarray(parents)
            self._parent[images] = grandparents
