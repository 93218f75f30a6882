import json

from gpucache.cli import main
from tests.support.data import build, save_picture, write_jsonl


def sources(cache, capsys):
    assert main(["info", str(cache), "--json"]) == 0
    return {
        name.rpartition("/")[2]: share
        for name, share in json.loads(capsys.readouterr().out)["sources"].items()
    }


def test_info_counts_what_each_file_gave_without_its_rejected_rows(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("gpucache.builder.read.chunker._ROWS", (4, 4))
    text = {"prompt": "ab", "response": "c"}  # 2 x (bos, newline, eos) + "user" + "assistant" + 3 = 22 tokens
    pictured = {**text, "image": save_picture(tmp_path / "a.jpg")}  # and 3 more
    files = [
        write_jsonl(tmp_path / "a.jsonl", [text] * 5 + [{**text, "response": ""}]),
        write_jsonl(tmp_path / "b.jsonl", [pictured, {**text, "image": "lost.jpg"}, pictured]),
    ]
    cache = build(tmp_path, files, recipe="chat", max_rejected=1)
    assert sources(cache, capsys) == {
        "a.jsonl": {"samples": 5, "tokens": 110},
        "b.jsonl": {"samples": 2, "tokens": 50},
    }
    assert main(["info", str(cache)]) == 0
    assert "b.jsonl: 2 samples, 50 text tokens" in capsys.readouterr().out


def test_a_document_in_pieces_counts_once(tmp_path, capsys):
    cache = build(tmp_path, [{"text": "a" * 20_000}])
    assert sources(cache, capsys) == {"train.jsonl": {"samples": 1, "tokens": 20_001}}
