"""Builds at the edge of what the machine, or the user's own code, allows."""

import io
import random
import threading
import time

import pytest
from PIL import Image

from gpucache import GpuCachedLoader
from gpucache.builder.overlap import Overlapper
from gpucache.decode import host_decoder
from gpucache.recipes.encoders import text
from tests.support import models
from tests.support.data import build, contents, encoded, picture, rejections, sentence


def test_an_error_of_the_rows_generator_is_passed_on_as_it_is(tmp_path):
    def rows():
        yield from [{"prompt": "p", "response": "r"}] * 300
        raise ConnectionError("the database has gone")

    with pytest.raises(ConnectionError, match="the database has gone"):
        build(tmp_path, rows())


def test_a_hub_dataset_brings_its_own_fingerprint(tmp_path, capsys):
    dataset = pytest.importorskip("datasets").Dataset.from_list([{"prompt": "p", "response": "r"}])
    build(tmp_path, dataset)
    build(tmp_path, dataset, quiet=False)
    assert "up to date" in capsys.readouterr().out


@pytest.mark.parametrize("allowed", [0, 3])
def test_slow_storage_makes_do_with_the_threads_that_can_be_had(monkeypatch, allowed):
    start, before = threading.Thread.start, threading.active_count()

    def start_a_few(thread):
        if threading.active_count() - before >= allowed:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_a_few)
    assert list(Overlapper().map(lambda number: time.sleep(0.002) or number, range(60))) == list(range(60))


def test_a_long_document_is_tokenised_in_pieces_with_the_same_tokens(tmp_path, monkeypatch):
    tokenizer, rng = models.tokenizer(), random.Random(0)
    document = " ".join(sentence(rng) for _ in range(2000))
    expected = [*tokenizer.encode(document), tokenizer.eos_token_id]
    monkeypatch.setattr(text, "_PIECE_CHARACTERS", 5000)
    monkeypatch.setattr(text, "MOST_CHARACTERS", 8000)
    cache = build(tmp_path, [{"text": document}], model=tokenizer)
    assert contents(cache, max_length=len(expected))[0][0] == expected


def test_an_answer_too_long_to_tokenise_is_rejected_by_its_row(tmp_path):
    rows = [{"prompt": "p", "response": "r" * length} for length in (1, 9_000_000)]
    (rejection,) = rejections(
        build(tmp_path, rows, model=models.tokenizer(), recipe="seq2seq", max_rejected=1)
    )
    assert (rejection["row"], rejection["reason"].split(":")[0]) == (2, "too long to tokenise")


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_giant_png_gives_the_same_pixels_by_its_leaner_way(tmp_path, monkeypatch, orientation):
    content = encoded(picture(500, 700), "PNG", orientation)
    assert Image.open(io.BytesIO(content)).format == "PNG"
    cache = build(tmp_path, iter([{"image": content, "caption": "c"}]), max_pixels=20_000)
    (usual,) = GpuCachedLoader(cache, batch_size=1, backend="cpu", device="cpu")
    monkeypatch.setattr(host_decoder, "_GIANT_PIXELS", 1000)
    monkeypatch.setattr(host_decoder, "_decode_by_pillow", None)
    (lean,) = GpuCachedLoader(cache, batch_size=1, backend="cpu", device="cpu")
    assert (usual["pixel_values"] - lean["pixel_values"]).abs().mean() * 255 * 0.27 < 0.1
