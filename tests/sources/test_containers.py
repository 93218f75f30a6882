import io
import json
import os
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpucache import DataError, StaleCacheError
from gpucache.store.manifest import read_manifest
from tests.support.data import answers, build, contents, encoded, picture, python, rejections, write_jsonl
from tests.support.rows import write_tar

JPEGS = [encoded(picture(seed=seed)) for seed in range(3)]
CAPTIONS = ["one", "二", "three"]


def members(numbers):
    return [
        each
        for n in numbers
        for each in [
            (f"a/{n}.jpg", JPEGS[n]),
            (f"a/{n}.json", b'{"w": 1}'),
            (f"a/{n}.txt", CAPTIONS[n].encode()),
        ]
    ]


def write_images(folder):
    (folder / "sub").mkdir(parents=True)
    for number, jpeg in enumerate(JPEGS):
        (folder / f"sub/{number}.jpg").write_bytes(jpeg)
    return [{"file_name": f"sub/{number}.jpg", "text": text} for number, text in enumerate(CAPTIONS)]


def hub_parquet(folder):
    images = [{"bytes": jpeg, "path": "gone.jpg"} for jpeg in JPEGS]
    pq.write_table(
        pa.table({"image": images, "text": CAPTIONS, "id": [1, 2, 3]}), folder / "a.bin", row_group_size=2
    )
    return folder / "a.bin"


def tar_shards(folder):
    write_tar(folder / "0.tar", members([0, 1]))
    write_tar(folder / "1.tar.gz", members([2]), "w:gz")
    return folder / "*.tar*"


def metadata_folder(folder):
    write_jsonl(folder / "metadata.jsonl", write_images(folder))
    return folder


def caption_folder(folder):
    write_images(folder)
    for number, encoding in enumerate(["utf-8", "utf-16", "utf-8-sig"]):
        (folder / f"sub/{number}.txt").write_bytes(f"{CAPTIONS[number]}\r\n".encode(encoding))
    return folder


def several_files(folder):
    rows = write_images(folder)
    (folder / "z.csv").write_text(f"image,caption\nsub/0.jpg,{CAPTIONS[0]}\n")
    (folder / "parts").mkdir()
    for number in (1, 2):
        (folder / f"parts/{number}.json").write_text(
            json.dumps([{**rows[number], "file_name": f"../sub/{number}.jpg"}])
        )
    return [folder / "z.csv", str(folder / "parts")]


def generator(folder):
    return ({"image": jpeg, "caption": caption} for jpeg, caption in zip(JPEGS, CAPTIONS, strict=True))


def hub_dataset(folder):
    datasets = pytest.importorskip("datasets")
    columns = {"image": [{"bytes": jpeg, "path": None} for jpeg in JPEGS[::-1]], "caption": CAPTIONS[::-1]}
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).select([2, 1, 0])


@pytest.mark.parametrize(
    "make", [hub_parquet, tar_shards, metadata_folder, caption_folder, several_files, generator, hub_dataset]
)
def test_every_container_gives_the_same_samples(tmp_path, make):
    (tmp_path / "data").mkdir()
    cache = build(tmp_path, make(tmp_path / "data"))
    assert answers(cache) == CAPTIONS
    assert [images for *_, images in contents(cache)] == [[jpeg] for jpeg in JPEGS]


def test_embedded_images_are_stored_once_by_content_and_pillow_images_without_loss(tmp_path):
    from PIL import Image

    cache = build(
        tmp_path, iter([{"image": each, "caption": "c"} for each in (JPEGS[0], JPEGS[0], picture())])
    )
    assert read_manifest(cache).images == 2
    assert Image.open(io.BytesIO(contents(cache)[2][2][0])).tobytes() == picture().tobytes()


def test_plain_text_is_a_document_a_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("[one], two\r\n\r\n三".encode())
    assert contents(build(tmp_path, tmp_path / "a.txt"), max_length=15)[0][0] == [
        *b"[one], two",
        258,
        *"三".encode(),
        258,
    ]


def test_rows_that_lack_something_are_rejected_not_dropped(tmp_path):
    folder = caption_folder(tmp_path / "data")
    (folder / "sub/1.txt").unlink()
    tar = write_tar(
        tmp_path / "a.tar", [("0.jpg", JPEGS[0]), ("1.mp4", b"x"), ("1.txt", b"a clip"), *members([2])]
    )
    cache = build(tmp_path, [folder, tar], max_rejected=1)
    assert [(each["row"], each["reason"].split(":")[0]) for each in rejections(cache)] == [
        (2, "no caption"),
        (1, "unknown schema"),
        (2, "unsupported field"),
    ]


@pytest.mark.parametrize("kept", [700, 4096, 4100])
def test_a_tar_or_parquet_file_that_is_cut_short_is_an_error(tmp_path, kept):
    tar = write_tar(tmp_path / "a.tar", [(f"{n}.txt", b"x" * 512) for n in range(9)])
    for path, size in [(tar, kept), (hub_parquet(tmp_path), kept // 4)]:
        os.truncate(path, size)
        with pytest.raises(DataError, match=f"{path.name}, row"):
            build(tmp_path, path)


def test_a_missing_file_or_an_empty_glob_is_named(tmp_path):
    for name in ("absent.json", "absent-*.json"):
        with pytest.raises(DataError, match="absent"):
            build(tmp_path, tmp_path / name)


def test_chinese_names_and_text_under_a_locale_that_is_not_utf8(tmp_path):
    (tmp_path / "猫.jpg").write_bytes(JPEGS[0])
    data = write_jsonl(
        tmp_path / "数据.jsonl",
        [{"img": name, "prompt": "什么" * 9, "label": "猫"} for name in ("猫.jpg", "狗.jpg")],
    )
    environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for command in (["build", data, "--model", "bytes", "--max-rejected", "1", "--out"], ["show"], ["info"]):
        python("-m", "gpucache", *command, tmp_path / "cache", env=environment)
    assert answers(tmp_path / "cache") == ["猫"]


def described(name, number):
    return [
        (f"{name}.jpg", JPEGS[number]),
        (f"{name}.json", json.dumps({"caption": CAPTIONS[number]}).encode()),
    ]


def test_dots_in_a_tar_members_name_lose_no_answer(tmp_path):
    dotted = [
        *described("shot_10.15.01", 0),
        ("shot_10.15.02.txt", "二".encode()),
        ("shot_10.15.02.jpg", JPEGS[1]),
    ]
    two_images = [("pair.0.jpg", JPEGS[0]), ("pair.1.jpg", JPEGS[1]), ("pair.txt", b"both")]
    clashing = [(f"doc.{n}.json", json.dumps({"prompt": "p", "response": n}).encode()) for n in (1, 2)]
    cache = build(tmp_path, write_tar(tmp_path / "a.tar", dotted + two_images + clashing), max_rejected=1)
    assert answers(cache) == ["one", "二", "both"]
    assert [images for *_, images in contents(cache)] == [JPEGS[:1], JPEGS[1:2], JPEGS[:2]]
    (rejection,) = rejections(cache)
    assert "doc.2.json and another member of doc.* both give 'response'" in rejection["reason"]


@pytest.mark.parametrize("first", [".jpg", ".json"])
def test_a_tar_whose_members_are_not_adjacent_stops_the_build(tmp_path, first):
    row = json.dumps({"question": "What?", "answer": "That."}).encode()
    sorted_members = [each for n in range(250) for each in [(f"{n}.jpg", JPEGS[0]), (f"{n}.json", row)]]
    apart = sorted(sorted_members, key=lambda member: not member[0].endswith(first))
    with pytest.raises(
        DataError, match=r"a.tar, row 251: the members named 0\.\* are not adjacent.*--sort=name"
    ):
        build(tmp_path, write_tar(tmp_path / "a.tar", apart), max_rejected=1)
    assert len(answers(build(tmp_path, write_tar(tmp_path / "a.tar", sorted_members)))) == 250


def test_img2datasets_parquet_gives_images_and_captions_and_rejects_failed_downloads(tmp_path):
    when = pa.array([1, 2], pa.timestamp("ns"))
    table = pa.table(
        {"caption": ["one", "two"], "url": ["http://a/a.jpg"] * 2, "jpg": [JPEGS[0], None], "at": when}
    )
    pq.write_table(table, tmp_path / "0.parquet", version="2.6")
    cache = build(tmp_path, tmp_path / "0.parquet", max_rejected=1)
    assert [images for *_, images in contents(cache)] == [[JPEGS[0]]]
    assert [each["reason"].split(":")[0] for each in rejections(cache)] == ["no image"]


@pytest.mark.parametrize("top", ["", "images/"])
def test_images_are_read_from_a_zip_file_and_a_change_in_it_is_seen(tmp_path, top):
    def write_zip(jpegs):
        with zipfile.ZipFile(tmp_path / "images.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for number, jpeg in enumerate(jpegs):
                archive.writestr(f"{top}{number}.jpg", jpeg)

    write_zip(JPEGS)
    rows = [{"image": f"./{number}.jpg", "caption": "c"} for number in range(4)]
    options = {"media_dir": tmp_path / "images.zip", "max_rejected": 1, "workers": 2}
    cache = build(tmp_path, rows, **options)
    assert [images for *_, images in contents(cache)] == [[jpeg] for jpeg in JPEGS]
    assert [each["reason"].split(":")[0] for each in rejections(cache)] == ["missing image"]
    write_zip(JPEGS[::-1])
    with pytest.raises(StaleCacheError, match=r"0\.jpg has changed"):
        build(tmp_path, tmp_path / "train.jsonl", **options)
