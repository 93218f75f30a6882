"""Workers that read their own pieces give what one reader gives."""

import gzip
import io
import json
import os
import random
import statistics
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpucache import CachedDataset, DataError, StaleCacheError
from gpucache.builder import feed
from gpucache.builder.read.pieces import read_piece
from gpucache.builder.workers.worker import Worker
from gpucache.store.manifest import read_manifest
from tests.support.data import answers, build, contents, rejections, visualglm_rows, write_jsonl


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("gpucache.sources.line_source._PIECE_BYTES", (300, 300))
    monkeypatch.setattr("gpucache.sources.parquet_rows._PIECE_ROWS", (5, 5))
    monkeypatch.setattr("gpucache.builder.read.pieces._BUNDLE_ROWS", 3)
    monkeypatch.setattr("gpucache.builder.read.chunker._ROWS", (7, 7))


@pytest.fixture
def read_here(monkeypatch):
    """The source and the number of each row that the coordinator has read itself."""
    bundled, seen = feed.bundled, []

    def watched(rows, *more):
        return bundled(
            (seen.append((os.path.basename(row.source.name), row.number)) or row for row in rows), *more
        )

    monkeypatch.setattr(feed, "bundled", watched)
    return seen


def everything(cache):
    manifest, dataset = read_manifest(cache), CachedDataset(cache)
    columns = [dataset.row(sample_id) for sample_id in range(len(dataset))]
    return manifest.identity, list(manifest.notes.items()), contents(cache), columns, rejections(cache)


def in_pieces_as_in_one(folder, data, read_here, **options):
    options = {"max_rejected": 1, **options}
    serial = build(folder, data, out="serial", workers=1, **options)
    read_here.clear()
    pieces = build(folder, data, out="pieces", workers=2, **options)
    assert everything(pieces) == everything(serial)
    assert not list(pieces.glob("*.tmp"))
    return pieces


def pairs(count, start=0):
    return [{"prompt": f"q{n}", "response": f"答案 {n}", "score": n} for n in range(start, start + count)]


@pytest.mark.parametrize("seed", range(8))
def test_json_lines_however_they_are_saved_and_wherever_they_are_cut(tmp_path, monkeypatch, read_here, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("gpucache.sources.line_source._PIECE_BYTES", (rng.randint(20, 400),) * 2)
    pictured = visualglm_rows(tmp_path, 6)
    content, good, broken_lines = b"\xef\xbb\xbf" * (seed % 2), [], []
    for line in range(1, 70):
        kind = rng.choice(["row"] * 6 + ["long", "blank", "broken", "missing"]) if line > 2 else "row"
        row = {
            **rng.choice(pictured),
            "label": f"猫{line}" * (45 if kind == "long" else 1),
            f"key{line % 3}": 1,
        }
        text = json.dumps({**row, "img": "gone.jpg"} if kind == "missing" else row, ensure_ascii=False)
        text = {"blank": " ", "broken": text[:-3]}.get(kind, text)
        content += text.encode() + rng.choice([b"\n", b"\n", b"\r\n", b"\r"])
        if kind in ("row", "long"):
            good.append(row["label"])
        elif kind == "broken":
            broken_lines.append(f"line {line}")
    (tmp_path / "train.jsonl").write_bytes(content.rstrip() if seed % 3 else content)

    cache = in_pieces_as_in_one(tmp_path, tmp_path / "train.jsonl", read_here)
    assert read_here == []
    assert answers(cache) == good
    reasons = [each["reason"] for each in rejections(cache) if "JSON" in each["reason"]]
    assert [reason.split(": ")[1] for reason in reasons] == broken_lines


def test_plain_text(tmp_path, read_here):
    (tmp_path / "a.txt").write_text(
        "".join(f"\ufeffdocument {n}\n" + "\n" * (n % 7 == 0) for n in range(80)), encoding="utf-8"
    )
    options = {"recipe": "text", "max_rejected": 0}
    serial = build(tmp_path, tmp_path / "a.txt", out="serial", **options)
    read_here.clear()
    pieces = build(tmp_path, tmp_path / "a.txt", out="pieces", workers=2, **options)
    assert read_here == []
    assert contents(pieces, max_length=16) == contents(serial, max_length=16)


@pytest.mark.parametrize("group_rows", [1, 4, 13, 100])
def test_parquet_in_row_groups_of_any_size(tmp_path, read_here, group_rows):
    rows = visualglm_rows(tmp_path, 41)
    embedded = [{**row, "img": {"bytes": (tmp_path / row["img"]).read_bytes(), "path": None}} for row in rows]
    embedded[30]["img"]["bytes"] = b"no picture"
    pq.write_table(pa.Table.from_pylist(embedded), tmp_path / "a.parquet", row_group_size=group_rows)
    cache = in_pieces_as_in_one(tmp_path, tmp_path / "a.parquet", read_here)
    assert read_here == []
    assert answers(cache) == [row["label"] for row in rows[:30] + rows[31:]]
    assert [each["row"] for each in rejections(cache)] == [31]


def test_tar_files_are_a_piece_each(tmp_path, read_here):
    rows = visualglm_rows(tmp_path, 15)
    for shard in range(3):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as tar:
            for row in rows[shard * 5 : shard * 5 + 5]:
                tar.add(tmp_path / row["img"], row["img"])
                caption = tarfile.TarInfo(row["img"].replace("jpg", "txt"))
                caption.size = len(row["label"].encode())
                tar.addfile(caption, io.BytesIO(row["label"].encode()))
    cache = in_pieces_as_in_one(tmp_path, str(tmp_path / "*.tar"), read_here)
    assert read_here == []
    assert answers(cache) == [row["label"] for row in rows]


def test_a_large_file_that_cannot_be_divided_is_read_in_its_turn(tmp_path, monkeypatch, read_here):
    monkeypatch.setattr("gpucache.sources.file_source.FileSource.most_piece_bytes", 100)
    lines = write_jsonl(tmp_path / "a.jsonl", pairs(20))
    (tmp_path / "b.json").write_text(json.dumps(pairs(20, 20), indent=1))
    (tmp_path / "c.gz").write_bytes(gzip.compress(write_jsonl(tmp_path / "c", pairs(40, 40)).read_bytes(), 0))
    (tmp_path / "d.jsonl").write_text(lines.read_text(encoding="utf-8"), encoding="utf-16")
    files = [tmp_path / name for name in ("a.jsonl", "b.json", "c.gz", "d.jsonl", "a.jsonl")]
    cache = in_pieces_as_in_one(tmp_path, files, read_here)
    assert {name for name, _ in read_here} == {"b.json", "c.gz", "d.jsonl"}
    assert answers(cache) == [row["response"] for row in pairs(80) + pairs(20) * 2]


@pytest.mark.parametrize("container", ["jsonl", "parquet"])
def test_a_row_that_stops_the_build_is_named_by_its_number_in_the_file(tmp_path, container):
    rows = [{**row, "a_chosen": None, "a_rejected": None} for row in pairs(300)]
    rows[280] = {**rows[280], "response": None, "a_chosen": "yes", "a_rejected": "no"}
    path = write_jsonl(tmp_path / f"a.{container}", rows)
    if container == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=50)
    with pytest.raises(DataError, match=rf"a\.{container}, row 281: "):
        build(tmp_path, path, workers=2)
    assert not list((tmp_path / "cache").glob("scratch-*"))


def test_what_a_worker_cannot_read_the_coordinator_does(tmp_path, monkeypatch, read_here):
    def failing(piece, *more):
        if piece.bounds.start == 900:
            raise OSError("this node does not see the file")
        return read_piece(piece, *more)

    monkeypatch.setattr("gpucache.builder.workers.worker.read_piece", failing)
    path = write_jsonl(tmp_path / "a.jsonl", pairs(60))
    path.write_bytes(path.read_bytes() + b"{broken\n")
    cache = in_pieces_as_in_one(tmp_path, path, read_here)
    assert 10 < read_here[0][1] < 25
    assert rejections(cache)[0]["row"] == 61


def test_a_file_that_changes_between_its_pieces_stops_the_build(tmp_path, monkeypatch):
    path, build_chunk = write_jsonl(tmp_path / "a.jsonl", pairs(400)), Worker.build

    def editing(self, chunk):
        if chunk.first_row == 0:
            write_jsonl(tmp_path / "new", pairs(400, start=1)).replace(path)
        return build_chunk(self, chunk)

    monkeypatch.setattr(Worker, "build", editing)
    with pytest.raises(DataError, match=r"a\.jsonl changed while it was being read"):
        build(tmp_path, path, workers=2)


def test_a_mapped_column_may_be_in_one_piece_only_but_must_be_in_one(tmp_path):
    rows = pairs(300)
    rows[290]["rules"] = "be brief"
    cache = build(tmp_path, rows, workers=2, columns={"system": "rules"}, recipe="chat")
    assert len(CachedDataset(cache)) == 300
    with pytest.raises(DataError, match="has the column in --columns system=rule"):
        build(tmp_path, rows, out="other", workers=2, columns={"system": "rule"}, recipe="chat")


def test_a_rerun_in_pieces_extends_and_names_the_first_of_many_changes(tmp_path):
    rows = pairs(100)
    first = read_manifest(build(tmp_path, rows[:70], workers=1))
    extended = build(tmp_path, rows, workers=2)
    assert read_manifest(extended).record_shards[:10] == first.record_shards
    assert answers(extended) == [row["response"] for row in rows]
    with pytest.raises(StaleCacheError, match="row 34 of"):
        build(tmp_path, rows[:33] + rows[34:], workers=4)


def test_rows_wait_on_disk_only_until_they_are_built(tmp_path, monkeypatch):
    build_chunk = Worker.build

    def counting(self, chunk):
        with (tmp_path / "waiting").open("a") as counts:
            print(len(list((tmp_path / "cache").glob("scratch-*"))), file=counts)
        return build_chunk(self, chunk)

    monkeypatch.setattr(Worker, "build", counting)
    build(tmp_path, pairs(400), workers=2)  # in about 80 pieces
    assert 1 <= statistics.median(map(int, (tmp_path / "waiting").read_text().split())) <= 20
