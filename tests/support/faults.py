"""Kills builds and damages caches at random. The tests do a little, and `benchmarks/faults.py` a lot."""

import collections
import contextlib
import os
import random
import shutil
import subprocess
import sys
import time

from gpucache import GpuCacheError
from gpucache.store.manifest import read_manifest
from gpucache.store.verify import damaged_files
from tests.support.data import ROOT, build, contents, write_jsonl

# Chunks of 8 rows make a small build pass through every state that a large one does.
BUILD = """
import signal, sys, gpucache.builder.read.chunker, gpucache.builder.build, gpucache.cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
gpucache.builder.read.chunker._ROWS = 8, 8
gpucache.sources.line_source._PIECE_BYTES = 700, 700
print(flush=True)
sys.exit(gpucache.cli.main(sys.argv[1:]))
"""


def start_build(data, out, *more, prelude=""):
    """Returns when the imports are done, and the build is about to begin."""
    command = [
        sys.executable,
        "-c",
        prelude + BUILD,
        "build",
        data,
        "--out",
        out,
        "--model",
        "bytes",
        "--workers",
        "2",
        *more,
    ]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=ROOT)
    process.stdout.readline()
    return process


def finish(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output


def count_parts(cache):
    return len(list(cache.glob("part-*")))


def assert_holds_only_its_own(cache, besides=()):
    own = {file.name for file in read_manifest(cache).files()} | {"manifest.json", "rejected.jsonl"}
    assert {name for name in os.listdir(cache) if name[0] != "."} == {*own, *besides}


def kill_and_resume(data, folder, kills, seed):
    """Checks each resumed cache against a clean one, and returns how many kills fell in mid-build.

    Each kill comes a random time after a random part has appeared.
    """
    rng, process = random.Random(seed), start_build(data, folder / "clean")
    began = time.monotonic()
    process.stdout.readline()
    duration = time.monotonic() - began
    finish(process)
    expected, parts = contents(folder / "clean"), count_parts(folder / "clean")
    in_mid_build = 0
    for number in range(kills):
        out = folder / f"killed-{number}"
        with start_build(data, out) as process:
            awaited = rng.randint(0, parts)
            while count_parts(out) < awaited and process.poll() is None:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, duration / parts))
            process.kill()
        if count_parts(out) and not (out / "manifest.json").exists():
            in_mid_build += 1
        finish(start_build(data, out))
        assert contents(out) == expected
        assert_holds_only_its_own(out)
    return in_mid_build


def kill_rebuilds(data, folder, kills, seed):
    """Kills overwrites that reuse images and give space back, while another cache shares those images."""
    rng, first = random.Random(seed), folder / "first"
    finish(start_build(data, first))
    before, edited = contents(first), data.with_name("edited.jsonl")
    edited.write_bytes(b"".join(rng.sample(data.read_bytes().splitlines(keepends=True), len(before) // 2)))
    finish(start_build(edited, folder / "edited"))
    after, parts = contents(folder / "edited"), count_parts(folder / "edited")
    in_mid_build = 0
    for number in range(kills):
        out = folder / f"rebuilt-{number}"
        shutil.copytree(first, out, copy_function=os.link)
        awaited = count_parts(out) + rng.randint(0, parts + 2)
        with start_build(edited, out, "--overwrite") as process:
            while count_parts(out) < awaited and process.poll() is None:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.01))
            process.kill()
        assert contents(out) in (before, after)
        in_mid_build += contents(out) == before
        finish(start_build(edited, out, "--overwrite"))
        assert contents(out) == after
        assert_holds_only_its_own(out)
    assert not list(damaged_files(first, read_manifest(first), int))
    return in_mid_build


@contextlib.contextmanager
def damaged_at_random(cache, rng):
    """One of its files, each kind as often, with a bit flipped or its end cut off. Links to it suffer too."""
    kinds = collections.defaultdict(list)
    for name in ["manifest.json", *(file.name for file in read_manifest(cache).files())]:
        kinds[name.split("-")[0], name.split(".")[-1]].append(cache / name)
    path = rng.choice(rng.choice(list(kinds.values())))
    original = path.read_bytes()
    spoiled, at = bytearray(original), rng.randrange(len(original))
    spoiled[at] ^= 1 << rng.randrange(8)
    path.write_bytes(original[:at] if rng.random() < 0.25 else spoiled)
    yield path
    path.write_bytes(original)


def outcome_of_reading(cache, expected, damaged):
    try:
        found = contents(cache)
    except GpuCacheError as error:
        found = str(error)
    assert found == expected or damaged.name in found
    return "right data" if found == expected else "error"


def damage_and_read(cache, trials, seed):
    """Each trial must give the right data or an error that names the file, and `verify` must find it."""
    rng, expected, outcomes = random.Random(seed), contents(cache), collections.Counter()
    manifest = read_manifest(cache)
    for _ in range(trials):
        with damaged_at_random(cache, rng) as path:
            outcomes[outcome_of_reading(cache, expected, path)] += 1
            if path.name != "manifest.json":
                (line,) = damaged_files(cache, manifest, int)
                assert path.name in line
    return outcomes


def damage_and_rebuild(folder, rows, trials, seed):
    """An overwrite must cure a cache. Returns what became of reading another, which shares its images."""
    rng, outcomes = random.Random(seed), collections.Counter()
    first = build(folder, rows, out="first")
    other = build(folder, first, out="other", recipe="chat", train_on="all")
    edited = write_jsonl(folder / "edited.jsonl", [rows[-1], *rows])
    expected, expected_of_other = contents(build(folder, edited, out="clean")), contents(other)
    for _ in range(trials):
        with damaged_at_random(first, rng) as path:
            shutil.copytree(first, folder / "cured", copy_function=os.link)
            cured = build(folder, edited, out="cured", overwrite=True)
            assert contents(cured) == expected
            assert not list(damaged_files(cured, read_manifest(cured), int))
            shutil.rmtree(cured)
            outcomes[outcome_of_reading(other, expected_of_other, path)] += 1
    return outcomes
