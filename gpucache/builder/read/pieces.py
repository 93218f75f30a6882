"""A worker's reading of one piece of a source."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from gpucache.builder.read.bundles import Bundle, bundled
from gpucache.builder.read.media import MediaFinder
from gpucache.builder.read.packed_rows import Spilled
from gpucache.sources.reader import read_source_by_schema
from gpucache.sources.source import Source
from gpucache.store.files import new_path

_BUNDLE_ROWS = 4096


class ReadPiece(NamedTuple):
    source: Source  # with what it has counted
    bundles: list[Bundle]
    spill: Path  # where their rows wait, so that they need not pass through the coordinator


def read_piece(piece: Source, finder: MediaFinder, folder: Path) -> ReadPiece:
    path = new_path(folder, "scratch", "tmp")
    bundles = []
    with path.open("wb") as spill:
        for bundle in bundled(read_source_by_schema(piece), finder, _BUNDLE_ROWS):
            start = spill.tell()
            spill.write(bytes(bundle.packed.content))
            packed = dataclasses.replace(bundle.packed, content=Spilled(path, start, spill.tell()))
            bundles.append(bundle._replace(packed=packed))
    piece.require_unchanged()
    return ReadPiece(piece, bundles, path)
