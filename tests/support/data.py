"""Small inputs, and plain views of what comes out."""

import functools
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from gpucache import CachedDataset, build_cache
from gpucache._photos import photo_like

ROOT = Path(__file__).parents[2]
WORDS = [
    "the",
    "a",
    "cat",
    "sits",
    "on",
    "red",
    "mat",
    "what",
    "is",
    "this",
    "图片",
    "猫",
    "naïve",
    "42",
    "\n",
    "!",
]


_pixels = functools.lru_cache(2048)(photo_like)  # many tests ask for the same, and making them is slow


def picture(height=48, width=64, seed=0):
    return Image.fromarray(_pixels(height, width, seed))


def page_of_text(size, mode="RGB", ground="white", ink="black"):
    line = Image.new("L", (size[0], 24))  # with room for descenders
    ImageDraw.Draw(line).text((2, 0), "The quick brown fox jumps over the lazy dog. " * 30, fill=255)
    page = Image.new(mode, size, ground)
    for top in range(0, size[1], 12):
        page.paste(ink, (0, top), mask=line)
    return page


def encoded(image, kind="JPEG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def save_picture(path, height=48, width=64, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(picture(height, width, seed), **options))
    return path.name


def sentence(rng, most=12):
    return " ".join(["so", *rng.choices(WORDS, k=rng.randint(0, most)), "end"])


def visualglm_rows(folder, count, start=0):
    return [
        {
            "img": save_picture(folder / f"{n}.jpg", 40 + n % 7, 56 - n % 5, n),
            "prompt": f"q{n}",
            "label": f"答案 {n}",
        }
        for n in range(start, start + count)
    ]


def chat_rows(folder, count, seed=0):
    rng = random.Random(seed)
    names = [
        save_picture(folder / f"{n}.jpg", rng.randint(40, 130), rng.randint(40, 130), n)
        for n in range(count // 3)
    ]
    rows = []
    for number in range(count):
        turns = [(role, sentence(rng)) for _ in range(rng.randint(1, 2)) for role in ("user", "assistant")]
        images = rng.sample(names, rng.randint(1, 2)) if number % 3 == 0 else []
        rows.append({"messages": [{"role": role, "content": text} for role, text in turns], "images": images})
    return rows


def text_rows(folder, count):
    return [{"messages": row["messages"]} for row in chat_rows(folder, count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def build(folder, data, out="cache", **options):
    """`data` is a list of rows, written as JSON Lines first, or whatever else `build_cache` takes."""
    if isinstance(data, list) and isinstance(data[0], dict):
        data = write_jsonl(folder / "train.jsonl", data)
    return build_cache(data, out=folder / out, **{"model": "bytes", "workers": 1, "quiet": True, **options})


def only_cache(root):
    """Before Python 3.11, `glob("*/")` gives files too."""
    (cache,) = (path for path in Path(root).iterdir() if path.is_dir())
    return cache


def contents(cache, **options):
    """Every sample's IDs, labels and image bytes."""
    return [
        (item["input_ids"].tolist(), item["labels"].tolist(), [bytes(image.data) for image in item["images"]])
        for item in CachedDataset(cache, **options)
    ]


def answers(cache):
    """The supervised text of each sample of a cache that was built with `--model bytes`."""
    return [bytes(token for token in labels if 0 <= token < 256).decode() for _, labels, _ in contents(cache)]


def rejections(cache):
    return [json.loads(line) for line in (cache / "rejected.jsonl").read_text(encoding="utf-8").splitlines()]


def rewrite_manifest(cache, **changes):
    from gpucache.store.settings import digest  # not at the top: this module also runs in the first release

    fields = {**json.loads((cache / "manifest.json").read_text()), **changes}
    del fields["checksum"]
    (cache / "manifest.json").write_text(json.dumps({**fields, "checksum": digest(fields)}))


def levels(ours, theirs, std):
    """The mean difference of two normalised images, in levels of 255."""
    return float(
        np.abs(np.asarray(ours, np.float32) - np.asarray(theirs, np.float32)).mean() * 255 * np.mean(std)
    )


def python(*arguments, check=True, **options):
    """Runs another interpreter, which can import `tests`."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=900,
        **{"cwd": ROOT, **options},
    )
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def torchrun(*arguments, ranks=2, **options):
    import socket

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    return python(*launch, *arguments, **options)
