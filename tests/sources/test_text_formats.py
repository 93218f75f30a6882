"""JSON, JSON Lines and CSV, as people save them and as they break."""

import bz2
import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpucache import DataError
from gpucache.errors import RowError
from gpucache.sources.discover import open_sources
from gpucache.sources.reader import read_by_schema
from gpucache.sources.source import ReadOptions
from tests.support.data import build, python, rejections, write_jsonl

ROWS = [
    {"img": "猫.jpg", "prompt": 'Say "hi", twice;\tplease', "label": "这是一只猫\n在垫子上"},
    {"img": "b.jpg", "prompt": "多少？", "label": "3.10"},
    {"img": "c.jpg", "prompt": "{[", "label": "a \\ b"},
]
EXPECTED = [(row["img"], row["prompt"], row["label"]) for row in ROWS]


def as_csv(separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(
        [ROWS[0], *map(dict.values, ROWS)]
    )
    return text.getvalue()


def as_json(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


LINES = "".join(as_json(row) + "\n" for row in ROWS)
TEXTS = {
    "array.json": as_json(ROWS),
    "array.jsonl": as_json(ROWS, indent=2),
    "escaped.json": json.dumps(ROWS),
    "comma.json": as_json(ROWS)[:-1] + ",\n]",
    "number.json": as_json([{"id": float("nan"), **row} for row in ROWS]).replace('"3.10"', "3.10"),
    "wrapped.json": as_json({"info": {"year": 1}, "images": [{"id": 1}], "annotations": ROWS, "n": 12345}),
    "wrapped-indented.json": as_json({"data": ROWS}, indent=1),
    "concatenated.json": "\n".join(as_json(row, indent=2) for row in ROWS),
    "lines.jsonl": LINES,
    "lines.json": "\n" + LINES.replace("}\n", "}\n \n"),
    "lines": LINES.rstrip(),
    "plain.csv": as_csv(),
    "quoted.csv": as_csv(";", quoting=csv.QUOTE_ALL),
    "tabs.tsv": as_csv("\t"),
    "excel.txt": as_csv("\t"),
    "titled.csv": "sep=|\nMy images, 2024\n||\n"
    + as_csv("|").replace("img|prompt", " IMG | Prompt ")
    + "||\n\n",
}
SAVINGS = {
    "utf-8": str.encode,
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def read(path, content, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    examples = [entry.example for entry in read_by_schema(open_sources(path, ReadOptions(**options)))]
    return [
        str(each) if isinstance(each, RowError) else (*each.images, *(turn.text for turn in each.turns))
        for each in examples
    ]


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_saved_another_way_gives_the_same_rows(tmp_path, name):
    for saving, save in SAVINGS.items():
        assert read(tmp_path / name, save(TEXTS[name])) == EXPECTED, saving


@pytest.mark.parametrize("name", [name for name in TEXTS if name.endswith(("json", "jsonl"))])
def test_values_may_straddle_the_buffer_anywhere(tmp_path, monkeypatch, name):
    for size in range(1, 30):
        monkeypatch.setattr("gpucache.sources.json_stream._READ_CHARS", size)
        assert read(tmp_path / name, TEXTS[name]) == EXPECTED


@pytest.mark.parametrize("name", ["array.json", "lines.jsonl", "plain.csv"])
def test_gbk_names_the_option_and_is_read_with_it(tmp_path, name):
    with pytest.raises(DataError, match="--encoding"):
        read(tmp_path / name, TEXTS[name].encode("gbk"))
    assert read(tmp_path / name, TEXTS[name].encode("gbk"), encoding="gbk") == EXPECTED


@pytest.mark.parametrize("broken", [b'{"img": "x', b"[1]", b"oops", b'{"prompt": "\xff\xfe", "label": "a"}'])
@pytest.mark.parametrize("place", [0, 1, 3])
def test_one_broken_line_loses_only_its_row(tmp_path, broken, place):
    lines = LINES.encode().splitlines()
    lines.insert(place, broken)
    rows = read(tmp_path / "a.jsonl", b"\n".join(lines))
    assert isinstance(rows.pop(place), str)
    assert rows == EXPECTED


def test_a_single_row_is_not_taken_for_a_wrapper(tmp_path):
    row = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}
    assert read(tmp_path / "a.json", as_json(row)) == [("Q", "A")]


@pytest.mark.parametrize(
    ("name", "content", "sign"),
    [
        ("a.json", as_json(ROWS, indent=1)[:-2], r"line 16, column 3 \(row 4\): the file breaks off"),
        ("a.json", as_json(ROWS).replace("}, {", "} {"), r"line 1, column 83 \(row 2\): expected ','"),
        ("a.json", as_json({"train": ROWS, "val": ROWS}), "both 'train' and 'val'"),
        ("a.json", "", "empty.*--columns"),
        ("a.json", "[]", "empty"),
        ("a.json", '[{"foto": 1, "frage": 2}]', r"\['foto', 'frage'\].*--columns"),
        ("a.csv", "foto;frage\n1;2\n", r"\['foto', 'frage'\].*--columns"),
        ("a.csv", 'prompt,label\na,"b\nc,d\ne,f\n', "line 2: .*quote"),
        ("a.csv", "prompt,label,label\na,b,c\n", "two columns"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "cannot be read to its end"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_malformed_file_is_an_error_that_says_where(tmp_path, name, content, sign):
    with pytest.raises(DataError, match=f"{name}.*{sign}"):
        read(tmp_path / name, content)


def test_a_csv_row_with_a_stray_separator_is_rejected_not_shifted(tmp_path):
    first, second = read(tmp_path / "a.csv", "prompt,label\nHello, you,fine\nQ,A\n")
    assert "line 2 has 3 cells" in first
    assert second == ("Q", "A")


@given(
    st.sampled_from(sorted(TEXTS)),
    st.lists(
        st.tuples(
            st.floats(0, 1),
            st.integers(0, 9),
            st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b",", b"}", b"["]),
        ),
        max_size=4,
    ),
)
def test_mangled_files_give_rows_or_a_clear_error(tmp_path, name, edits):
    content = bytearray(TEXTS[name].encode())
    for share, removed, inserted in edits:
        at = int(share * len(content))
        content[at : at + removed] = inserted
    try:
        rows = read(tmp_path / name, bytes(content))
    except DataError as error:
        rows = [str(error)]
        assert name in rows[0]
    assert rows


KEYS = [
    "messages",
    "conversations",
    "prompt",
    "label",
    "image",
    "text",
    "role",
    "content",
    "from",
    "value",
    "type",
    "history",
    "video",
    "system",
]
WORDS = st.sampled_from(
    ["user", "assistant", "gpt", "image", "text", "<image>", "[", '["', "", "a\0b", "data:", "s3://a/b"]
)
LEAVES = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4) | WORDS
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=8,
)


@given(
    st.lists(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=4) | VALUES, min_size=15, max_size=30)
)
def test_every_mangled_row_ends_as_a_sample_or_a_rejection(tmp_path, rows):
    from gpucache import CachedDataset

    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", "label": "A"}, *rows])
    cache = build(tmp_path, data, recipe="chat", max_rejected=1, overwrite=True)
    rejected = rejections(cache)
    assert len(CachedDataset(cache)) + len({each["row"] for each in rejected}) == 1 + len(rows)
    assert not [each for each in rejected if each["reason"].startswith("cannot be tokenised")]


CAPPED = """
import resource, sys, gpucache.builder.build, gpucache.cli, psutil
room = psutil.Process().memory_info().vms + (400 << 20)
resource.setrlimit(resource.RLIMIT_AS, (room, room))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
options = ["--out", sys.argv[1] + ".cache", "--model", "bytes", "--workers", "1"]
sys.exit(gpucache.cli.main(["build", sys.argv[1], *options]))
"""


@pytest.mark.parametrize(
    ("name", "opening", "filling", "option"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "', b"x", "--max-row-bytes"),
        ("a.json", b'[{"text": "', b"x", "--max-row-bytes"),
        ("a.json", b'[{"text": ', b"[", "--max-json-depth"),
        ("a.csv", b"prompt,label\na,", b"x", "--max-row-bytes"),
    ],
)
@pytest.mark.slow
def test_a_gigabyte_past_a_limit_is_refused_under_a_cap_on_memory_and_time(
    tmp_path, name, opening, filling, option
):
    (tmp_path / name).write_bytes(gzip.compress(opening) + gzip.compress(filling * (1 << 24)) * 64)
    done = python("-c", CAPPED, tmp_path / name, check=False)
    assert done.returncode == 1
    assert option in done.stderr
    assert "Traceback" not in done.stderr


def test_limits_can_be_raised(tmp_path):
    nested = '{"text": "[[[[", "x": ' + "[" * 150 + "]" * 150 + "}\n"
    assert ["--max-json-depth" in row for row in read(tmp_path / "a.jsonl", '{"text": "a"}\n' + nested)] == [
        False,
        True,
    ]
    assert read(tmp_path / "a.jsonl", nested * 2, max_json_depth=151) == [("[[[[",)] * 2


@pytest.mark.parametrize("level", [1, 5, 9])
def test_bzip2_is_read_at_any_level(tmp_path, level):
    assert read(tmp_path / "a.jsonl.bz2", bz2.compress(b'{"text": "a"}\n' * 2, level)) == [("a",)] * 2


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
@pytest.mark.parametrize("long", ["猫" * 40, 'x"]}\\\n' * 200], ids=["in bytes", "by far"])
def test_a_row_past_the_limit_is_rejected_alone_in_every_container(tmp_path, monkeypatch, name, long):
    monkeypatch.setattr("gpucache.sources.json_stream._READ_CHARS", 17)
    rows = [{"text": text} for text in ("a", long, "b")]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    cells = ["text", "a", '"' + long.replace('"', '""') + '"', "b"]
    text = {"a.json": f"[{','.join(lines)}]", "a.jsonl": "\n".join(lines), "a.csv": "\n".join(cells)}[name]
    first, second, third = read(tmp_path / name, text, max_row_bytes=100)
    assert (first, third) == (("a",), ("b",))
    assert "--max-row-bytes" in second


def test_a_row_too_deep_for_the_parser_is_rejected_alone_in_an_array(tmp_path):
    deep = '{"text": "]", "x": ' + "[" * 100_000 + "]" * 100_000 + "}"
    _, second, third = read(tmp_path / "a.json", f'[{{"text": "a"}}, {deep}, {{"text": "b"}}]')
    assert "--max-json-depth" in second
    assert third == ("b",)


def test_a_row_that_is_cut_off_inside_json_text_is_broken_and_not_deep(tmp_path):
    cut = json.dumps({"prompt": "p", "response": json.dumps([{"k": ["v"]}] * 20_000)})[:-9]
    assert "broken JSON" in read(tmp_path / "a.jsonl", '{"text": "a"}\n' + cut)[1]
