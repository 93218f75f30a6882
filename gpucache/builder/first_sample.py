"""A cache's first sample as text, for the build's summary."""

import codecs
import itertools
from pathlib import Path

import numpy as np

from gpucache.store.cache import Cache
from gpucache.store.manifest import Manifest
from gpucache.store.pairs import CHOSEN_HEADING, REJECTED_HEADING
from gpucache.store.records import record_ids, record_text

_EDGE_CHARACTERS = 150  # shown of each end of a long stretch
_MOST_STRETCHES = 9


def first_sample(folder: Path, manifest: Manifest) -> list[str]:
    """A heading, and the lines of the sample. An image is one token here."""
    cache = Cache(folder, manifest)
    view = cache.index.view(np.array([0]))
    (record,) = cache.records.read(view.samples)
    ids, vocabulary = record_ids(record).tolist(), cache.vocabulary()
    edges = [0, *(edge for span in view.spans.tolist() for edge in span), len(ids)]
    decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a character may lie in several tokens
    headings = iter([CHOSEN_HEADING, REJECTED_HEADING] if manifest.settings.get("pairs") else [])
    stretches = []
    for number, (start, end) in enumerate(itertools.pairwise(edges)):
        spelled = b"".join(vocabulary.get(token, f"<{token}>".encode()) for token in ids[start:end])
        text = _shortened(decoder.decode(spelled))
        is_supervised = number % 2 == 1
        if is_supervised and start == end:
            stretches.append(next(headings, ""))
        else:
            stretches.append(f"[[{text}]]" if is_supervised else text)
    if len(stretches) > _MOST_STRETCHES:
        stretches[_MOST_STRETCHES - 3 : -2] = [" ... "]
    origin = record_text(record)
    heading = (
        f"The first sample ({origin.source}, row {origin.row}), its supervised tokens in double brackets:"
    )
    return [heading, *(f"  {line}" for line in "".join(stretches).rstrip("\n").split("\n"))]


def _shortened(text: str) -> str:
    if len(text) <= 3 * _EDGE_CHARACTERS:
        return text
    return f"{text[:_EDGE_CHARACTERS]} ... {text[-_EDGE_CHARACTERS:]}"
