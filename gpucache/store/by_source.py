"""What each source file has given to a cache, from its parts."""

from typing import NamedTuple

import numpy as np

from gpucache._numbers import owners_of
from gpucache.store.cache import Cache
from gpucache.store.parts import read_part


class Share(NamedTuple):
    samples: int = 0
    tokens: int = 0  # as they are stored, with one for each image


def shares_by_source(cache: Cache) -> dict[str, Share]:
    """In the order of reading. They add up to the manifest's counts."""
    shares: dict[str, Share] = {}
    for file in cache.manifest.parts:
        part = read_part(cache.folder, file.name)
        records, origins = part.records, len(part.origins)
        slot_owner = owners_of(records.samples["slots"])
        accepted = np.ones(len(records.samples), bool)
        accepted[slot_owner[cache.index.images.take(records.slots["image"])["size"] == 0]] = False

        origin_of_row = np.arange(origins).repeat([origin.rows for origin in part.origins])
        rows = records.sample_rows[accepted]
        # A document in several pieces counts once.
        samples = np.bincount(origin_of_row[np.unique(rows)], minlength=origins)
        tokens = np.bincount(origin_of_row[rows], records.samples["length"][accepted], origins)
        for origin, more_samples, more_tokens in zip(part.origins, samples, tokens, strict=True):
            share = shares.get(origin.source, Share())
            shares[origin.source] = Share(share.samples + int(more_samples), share.tokens + int(more_tokens))
    return shares
