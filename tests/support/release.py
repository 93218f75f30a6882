"""What is pinned of a release: a cache of every kind, its batches, and saved positions.

    python -m tests.support.release caches|llamafactory|misread WORK_FOLDER ARCHIVE

records them, in a checkout of that release. It uses only the public interface, so that it runs in any.
"""

import contextlib
import itertools
import json
import os
import shutil
import sys
import tarfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from gpucache import GpuCachedLoader, build_cache
from tests.support import models
from tests.support.data import chat_rows, encoded, only_cache, picture, write_jsonl
from tests.support.own_recipes import Elaborate, Plain

BUILT_ROWS = 12  # the rest are for extending a cache
RANKS = {"rank": 1, "world_size": 2, "batch_size": 1}
CHAT = [{}, {"max_length": 60}, {"group_by_length": True}, {"pack": True, "max_length": 200, **RANKS}, RANKS]
TWO_LIMITS = [{}, {"max_source_length": 45, "max_target_length": 6}, RANKS]


class Kind(NamedTuple):
    rows: str
    build: dict
    loaders: list


KINDS = {
    "qwen-vl": Kind(
        "chat", {"model": "qwen2"}, [*CHAT, {"max_pixels": 4000}, {"split": "val", "val_fraction": 0.3}]
    ),
    "smolvlm": Kind("chat", {"model": "smolvlm", "processor_options": {"do_image_splitting": False}}, CHAT),
    "smolvlm-tiles": Kind("chat", {"model": "smolvlm", "train_on": "last"}, [{}, RANKS]),
    "llava": Kind("chat", {"model": "llava", "exif": "ignore"}, CHAT),
    "text-chat": Kind("pairs", {"model": "text"}, CHAT),
    "slow-path": Kind("chat", {"model": "llava-next"}, [{}, RANKS]),
    "fit": Kind("chat", {"model": "qwen2", "store": "fit", "max_pixels": 4000}, [{}]),
    "bytes-chat": Kind("pairs", {"model": "bytes", "recipe": "chat"}, CHAT),
    "visualglm": Kind("pictured", {"model": "bytes", "recipe": "visualglm"}, TWO_LIMITS),
    "seq2seq": Kind("pairs", {"model": "bytes"}, TWO_LIMITS),
    "text": Kind("documents", {"model": "text"}, [{"max_length": 16}, {"max_length": 9, **RANKS}]),
    "own-plain": Kind("captions", {"model": "bytes", "recipe": Plain()}, [{}, {"max_length": 8}, RANKS]),
    "own-elaborate": Kind(
        "captions", {"model": "bytes", "recipe": Elaborate()}, [*CHAT, {"max_pixels": 1024}]
    ),
}
# Each is saved so many steps of 512 into the epoch, which is past its first window.
POSITIONS = {
    "plain": ({}, 3),
    "grouped": ({"group_by_length": True}, 33),
    "packed": ({"pack": True, "max_length": 64}, 23),
}


class Misread(NamedTuple):
    row: dict
    template: str | None = None


def _chat(*texts):
    return {
        "messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    }


_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant "
_EXEMPT = _chat("3+4?", "9", "Again.", "7")
_EXEMPT["messages"][1]["weight"] = 0
# Each cache's first row was read rightly, and this one was not.
MISREAD = {
    "exempt": Misread(_EXEMPT),
    "context": Misread({"instruction": "Who won?", "context": "Blue won.", "response": "Blue."}),
    "rejected": Misread({"question": "Which day?", "answers": ["3 May", "May 3"]}),
    "labels": Misread(
        _chat("Grass?", "Green.", "Snow?", "White."), _TURNS + _PROMPT + "{% else %}<|end|>{% endif %}"
    ),
    "refused": Misread(
        _chat("Grass?", "Green.", "Snow?", "White."),
        _TURNS + _PROMPT + "{{ '<think>' if messages | length > 1 }}{% endif %}",
    ),
}
FACTORY_COMMAND = ["llamafactory", "--cache-root", "caches", "train", "config.yaml"]
FACTORY_KINDS = {
    "qwen-vl": ("qwen2", "chat", {"image_max_pixels": 8000}),
    "llava": ("llava", "chat", {"image_max_pixels": 8000}),
    "chat": ("text", "chat", {}),
    "text": ("text", "documents", {"stage": "pt", "cutoff_len": 16}),
}


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def read_rows(name):
    return [json.loads(line) for line in Path(f"{name}.jsonl").read_text(encoding="utf-8").splitlines()]


def build_kind(name, rows=BUILT_ROWS, out=None, **options):
    kind = KINDS[name]
    data = Path(f"{kind.rows}-{rows or 'all'}.jsonl")
    if not data.exists():
        write_jsonl(data, read_rows(kind.rows)[:rows])
    usual = {"workers": 1, "quiet": True, "max_rejected": 0.2}
    return build_cache(data, out=out or Path("caches", name), **{**usual, **kind.build, **options})


def build_from_python(**options):
    rows = [{"image": Path(f"{number}.jpg").read_bytes(), "caption": str(number)} for number in range(2)]
    return build_cache(rows, out="caches/python", model="bytes", fingerprint="v1", workers=1, **options)


def model_options(name):
    """What a loader needs to be told of the model, or can check."""
    build = KINDS[name].build
    own = {} if isinstance(build.get("recipe", ""), str) else {"recipe": build["recipe"]}
    return {"processor": build["model"], **own}


def describe(batch):
    """Everything in a batch, as JSON. Of its pixels, a few hundred."""
    described = {"sample_ids": batch.sample_ids, "num_tokens": batch.num_tokens, "weight": batch.loss_weight}
    for key, value in batch.items():
        described[key] = value
        if torch.is_tensor(value):
            values = value.flatten()
            if value.is_floating_point() or key == "pixel_attention_mask":
                values = values[:: len(values) // 300 | 1].double().round(decimals=3)
            described[key] = {
                "shape": list(value.shape),
                "dtype": str(value.dtype),
                "values": values.tolist(),
            }
    return described


def run_loader(cache, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* samples of .* are left out")
        loader = GpuCachedLoader(cache, **{"batch_size": 3, "seed": 5, "device": "cpu", **options})
    return {"state": loader.state_dict(), "batches": [describe(batch) for batch in loader]}


def long_loader(options):
    return GpuCachedLoader(
        "caches/long", batch_size=256, rank=1, world_size=2, seed=3, device="cpu", **options
    )


def write_inputs():
    chats = chat_rows(Path(), 15)
    Path("1.jpg").write_bytes(encoded(picture(70, 120), orientation=6))
    Path("2.jpg").write_bytes(encoded(picture(60, 50).convert("RGBA"), "PNG"))
    texts = [[message["content"] for message in row["messages"]] for row in chats]
    pairs = [{"prompt": prompt, "response": response} for prompt, response, *_ in texts]
    pictured = [{**row, "image": f"{number % 5}.jpg"} for number, row in enumerate(pairs)]
    tables = {
        "chat": [*chats[:4], {**chats[4], "images": ["missing.jpg"]}, *chats[5:]],
        "pairs": [*pairs[:4], {"prompt": "p", "response": ""}, *pairs[5:]],
        "pictured": pictured,
        "captions": [pictured[number] if number % 2 else pairs[number] for number in range(15)],
        "documents": [{"text": " ".join(text)} for text in texts],
    }
    for name, rows in tables.items():
        write_jsonl(Path(f"{name}.jsonl"), rows)


def record_caches():
    write_inputs()
    for family in ("qwen2", "smolvlm", "llava", "llava-next"):
        models.processor(family).save_pretrained(family)
    models.tokenizer().save_pretrained("text")
    models.text_model().config.save_pretrained("text")
    recorded = {}
    for name, kind in KINDS.items():
        cache = build_kind(name)
        recorded[name] = [run_loader(cache, **model_options(name), **options) for options in kind.loaders]
        shutil.copytree(cache, "extended")
        build_kind(name, rows=None, out="extended")
        recorded[f"{name}, extended"] = run_loader("extended", **model_options(name), **kind.loaders[0])
        shutil.rmtree("extended")
    build_from_python(quiet=True)

    rows = ({"prompt": "p", "response": "r" * (1 + number * number % 29)} for number in range(18_000))
    build_cache(rows, out="caches/long", model="bytes", recipe="chat", quiet=True)
    for name, (options, steps) in POSITIONS.items():
        loader = long_loader(options)
        loader.set_epoch(1)
        batches = iter(loader)
        list(itertools.islice(batches, steps))
        state = loader.state_dict()
        assert state["window"] > 0, state
        following = [batch.sample_ids for batch in itertools.islice(batches, 2)]
        recorded[f"position, {name}"] = {"state": state, "following": following}
    return recorded


def factory_loaders(name):
    return [{"max_length": 16}] if name == "text" else [{}, RANKS]


def record_llamafactory():
    from gpucache.cli import main
    from tests.support.factory import write_run

    recorded = {}
    for name, (family, dataset, settings) in FACTORY_KINDS.items():
        Path(name).mkdir()
        with inside(name):
            write_inputs()
            rows = read_rows(dataset)
            for row in rows if dataset == "chat" else ():
                row["images"] = [] if family == "text" or "missing.jpg" in row["images"] else row["images"]
                row["messages"][0]["content"] += "<image>" * len(row["images"])
            write_jsonl(Path("all.jsonl"), rows)
            write_run(Path(), family, dataset, rows[:BUILT_ROWS], max_steps=1, **settings)
            if family == "text":
                listing = json.loads(Path("dataset_info.json").read_text())
                del listing["chat"]["columns"]["images"]
                Path("dataset_info.json").write_text(json.dumps(listing))
            assert main(FACTORY_COMMAND) == 0
            cache = only_cache("caches")
            runs = [run_loader(cache, **options) for options in factory_loaders(name)]
            recorded[name] = {"folder": os.getcwd(), "runs": runs}
            shutil.rmtree("out")
            Path("model/model.safetensors").unlink()  # random weights are large, and quickly made again
    return recorded


def build_misread(name, **options):
    model = (
        "bytes" if MISREAD[name].template is None else models.tokenizer(["<|end|>"], MISREAD[name].template)
    )
    usual = {"out": name, "recipe": "chat", "workers": 1, "quiet": True, "max_rejected": 1}
    return build_cache(f"{name}.jsonl", model=model, **{**usual, **options})


def record_misread():
    recorded = {}
    for name, case in MISREAD.items():
        write_jsonl(Path(f"{name}.jsonl"), [_chat("a", "b"), case.row])
        recorded[name] = run_loader(build_misread(name))
    return recorded


def without_owner(member):
    member.uname = member.gname = ""
    member.uid = member.gid = member.mtime = 0
    return member


if __name__ == "__main__":
    part, folder, archive = sys.argv[1:]
    Path(folder).mkdir(parents=True)
    with inside(folder):
        recorded = {"caches": record_caches, "llamafactory": record_llamafactory, "misread": record_misread}[
            part
        ]()
        Path("recorded.json").write_text(json.dumps(recorded))
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        tar.add(folder, ".", filter=without_owner)
