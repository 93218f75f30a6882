"""Rows as a test states them, and samples as a person would read them."""

import csv
import io
import json
import re
import shlex
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

from gpucache import CachedDataset
from gpucache.cli import main
from tests.support.data import encoded, picture, write_jsonl

PICTURES = {name: encoded(picture(seed=seed)) for seed, name in enumerate(["a.jpg", "b.jpg"])}
_BOS, _EOS, _VISION_START = 257, 258, 260


def save_pictures(folder):
    for name, content in PICTURES.items():
        (folder / name).write_bytes(content)


def write_table(path, rows):
    """In the container that the suffix names. A CSV cell spells a list as pandas does."""
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    else:
        write_jsonl(path, rows)
    return path


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def chat(*texts, **columns):
    turns = [
        {"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)
    ]
    return {"messages": turns, **columns}


def samples(cache):
    """Of `--model bytes --recipe chat`, as in "user: <a.jpg>What?|assistant: ⟦A boat.⟧"."""
    described = []
    for item in CachedDataset(cache):
        images = [bytes(image.data) for image in item["images"]]
        sides = [""] if "input_ids" in item else ["chosen_", "rejected_"]
        texts = [
            _text(item[f"{side}input_ids"].tolist(), item[f"{side}labels"].tolist(), images) for side in sides
        ]
        described.append(" over ".join(texts))
    return described


def _text(ids, labels, images):
    names = {content: name for name, content in PICTURES.items()}
    pictures, text = iter(images), b""
    for token, label, before in zip(ids, labels, [-100, *labels], strict=False):
        text += "⟦".encode() * (label != -100 and before == -100)
        if token == _VISION_START:
            text += f"<{names[next(pictures)]}>".encode()
        elif token == _EOS:
            text += "⟧".encode() * (label != -100)
        elif token == _BOS:
            text += b"|"
        elif token < 256:
            text += bytes([token])
    return re.sub(r"\|(\w+)\n", r"|\1: ", text.decode()).removeprefix("|")


def command(data, *options):
    """Builds beside the data, and returns the exit status."""
    usual = ["--model", "bytes", "--recipe", "chat", "--workers", "1", "--overwrite"]
    return main(["build", str(data), "--out", str(data.parent / "cache"), *usual, *options])


def advice_in(message):
    """Each run of options that it gives, as a shell would split it."""
    option = r"--(?:columns|prompt|response|ignore) (?:'[^']*'|[^\s,]*[^\s,.])"
    return [shlex.split(run) for run in re.findall(f"{option}(?: {option})*", message)]
