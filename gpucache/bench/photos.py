"""Test data: generated JPEGs or a folder's, and many distinct files from a few."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import simplejpeg

from gpucache._photos import photo_like

_SIZES = ((375, 500), (333, 500), (500, 375), (480, 640), (375, 500), (300, 400))
COLOURS = {"red": (60, -20, -20), "green": (-20, 60, -20), "blue": (-20, -20, 60), "yellow": (45, 45, -40)}


def generated(count: int = 48) -> Iterator[tuple[bytes, str]]:
    """JPEGs of about 100 kB, as on the web, each with the name of its tint."""
    for seed, size, colour in zip(range(count), itertools.cycle(_SIZES), itertools.cycle(COLOURS)):
        pixels = photo_like(*size, seed, COLOURS[colour])
        yield simplejpeg.encode_jpeg(pixels, 95, colorsubsampling="420"), colour


def photographs(folder: Path) -> list[tuple[bytes, str]]:
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    return [(path.read_bytes(), path.stem.replace("_", " ")) for path in paths]


def distinct(jpeg: bytes, number: int) -> bytes:
    """The same picture in other bytes, because a repeated image would be stored and read only once."""
    return jpeg + number.to_bytes(8, "big")


def write_dataset(folder: Path, pictures: Iterable[tuple[bytes, str]], count: int) -> Path:
    """`count` byte-distinct files and their VisualGLM manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    manifest = folder / "train.jsonl"
    with manifest.open("w", encoding="utf-8") as rows:
        for number, (jpeg, label) in zip(range(count), itertools.cycle(pictures)):
            path = folder / f"{number // 1000:04d}" / f"{number:07d}.jpg"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(distinct(jpeg, number))
            row = {"img": str(path.relative_to(folder)), "prompt": "What?", "label": f"It is {label}."}
            rows.write(json.dumps(row) + "\n")
    return manifest
