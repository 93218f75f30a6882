import json
import shutil
import sys

import numpy as np
import pytest

from gpucache import CachedDataset, GpuCachedLoader, build_cache
from gpucache.cli import main
from tests.support import models
from tests.support.data import answers, build, python, save_picture, visualglm_rows, write_jsonl


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        try:
            assert main([*map(str, arguments)]) == status
        except SystemExit as stop:
            assert stop.code == status  # noqa: PT017
        output = capsys.readouterr()
        return output.err if status else output.out

    return command


def test_help_and_import_load_nothing_heavy():
    script = """
import sys, gpucache.cli
for command in ([], ["build"], ["info"], ["verify"], ["show"], ["doctor"], ["llamafactory"]):
    try:
        gpucache.cli.main([*command, "--help"])
    except SystemExit:
        pass
print({"torch", "transformers", "nvidia", "numpy"} & sys.modules.keys())
"""
    assert python("-c", script).stdout.endswith("set()\n")


def test_build_takes_every_option_of_build_cache_under_its_name():
    import argparse
    import inspect

    from gpucache import build_cache
    from gpucache.cli.build import add_arguments

    add_arguments(parser := argparse.ArgumentParser(add_help=False))
    actions = parser._actions  # noqa: SLF001
    assert {action.dest for action in actions} == inspect.signature(build_cache).parameters.keys() - {
        "fingerprint"
    }


def test_build_then_info(tmp_path, run):
    rows = [
        {"foto": row["img"], "q": row["prompt"], "label": row["label"]} for row in visualglm_rows(tmp_path, 4)
    ]
    data = write_jsonl(tmp_path / "a.jsonl", [*rows, rows[0], {**rows[0], "foto": "\x1b[2Jgone.jpg"}])
    command = [
        "build",
        data,
        "--out",
        tmp_path / "cache",
        "--model",
        "bytes",
        "--columns",
        "img=foto,prompt=q",
    ]
    refusal = run(*command, status=1)
    assert "\\x1b[2Jgone.jpg" in refusal
    assert "\x1b" not in refusal
    assert "5 samples" in run(*command, "--max-rejected", "0.2")
    assert answers(tmp_path / "cache")[3] == "答案 3"
    report = json.loads(run("info", tmp_path / "cache", "--json"))
    assert [report[key] for key in ("samples", "images", "rejected", "format_version", "recipe")] == [
        5,
        4,
        1,
        2,
        "visualglm",
    ]


def test_faults_exit_with_1_and_wrong_usage_with_2(tmp_path, visualglm_cache, run):
    for command in ("info", "verify", "show", "doctor"):
        assert "not a cache" in run(command, tmp_path, status=1)
    build_ = ["build", tmp_path / "absent.json", "--out", tmp_path / "cache", "--model", "bytes"]
    assert "absent.json" in run(*build_, status=1)
    assert "encoding" in run(*build_, "--encoding", "x", status=2)
    assert "FIELD=COLUMN" in run(*build_, "--columns", "x", status=2)
    assert "max_pixels" in run("info", visualglm_cache, "--max-pixels", 9, status=2)
    assert "--start" in run("show", visualglm_cache, "--start", 99, status=2)
    run(status=2)


def test_verify_names_every_damaged_file(visualglm_cache, tmp_path, run):
    cache = shutil.copytree(visualglm_cache, tmp_path / "cache")
    assert "26 images decode" in run("verify", cache, "--decode")
    images, records = next(cache.glob("images-*.lmdb")), next(cache.glob("records-*"))
    images.write_bytes(images.read_bytes()[:-1] + b"\x01")
    records.unlink()
    report = run("verify", cache, status=1)
    assert f"{images} fails" in report
    assert f"{records} is missing" in report


@pytest.mark.filterwarnings("ignore:.*left out")
def test_info_predicts_what_the_loader_does(chat_cache, run):
    limits = {"max_length": 96, "max_pixels": 4000}
    report = json.loads(
        run("info", chat_cache, "--json", "--max-length", 96, "--max-pixels", 4000, "--batch-size", 4)
    )
    whole, dataset = CachedDataset(chat_cache, max_pixels=4000), CachedDataset(chat_cache, **limits)
    lengths = [len(item["input_ids"]) for item in dataset]
    assert report["kept"] == len(dataset)
    assert report["left_out"] == dataset.left_out
    assert report["cut"] == sum(len(whole[item["sample_id"]]["input_ids"]) > 96 for item in dataset) > 0
    assert (
        list(report["lengths"].values())
        == np.percentile(lengths, [0, 50, 90, 99, 100], method="inverted_cdf").tolist()
    )
    for name, way in {"shuffled": {}, "grouped": {"group_by_length": True}, "packed": {"pack": True}}.items():
        computed = sum(batch["input_ids"].numel() for batch in GpuCachedLoader(dataset, batch_size=4, **way))
        assert report["padding"][name] == pytest.approx(1 - sum(lengths) / computed, abs=1e-3)


def test_show_prints_the_models_text_with_no_tokenizer_or_source(tmp_path, run, monkeypatch):
    row = {
        "image": save_picture(tmp_path / "a.jpg", 56, 84),
        "prompt": "Qué?\x1b[31m\u202e",
        "response": "猫 🐈",
    }
    cache = build(tmp_path, [row], model=models.processor("qwen2"))
    (tmp_path / "a.jpg").unlink()
    assert (
        "<|im_start|>user\n<|vision_start|>[image 84x56: 6 tokens]<|vision_end|>"
        "Qué?\\x1b[31m\\u202e<|im_end|>\n"
        "<|im_start|>assistant\n[[猫 🐈<|im_end|>\n]]"
    ) in run("show", cache)
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[1;32m猫 🐈<|im_end|>\n\x1b[0m" in run("show", cache)


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (
            {"img": "a.jpg", "prompt": "Q", "label": "A"},
            {},
            "<img>[image 224x224: 32 tokens]</img>问：Q\n答：[gMASK][[<bos>A<eos>]]",
        ),
        ({"prompt": "Q", "response": "A"}, {}, "Q<eos>[[A<eos>]]"),
        ({"text": "ab" * 600}, {}, "[[" + "ab" * 512 + "]]"),
        (
            {"image": "a.jpg", "caption": "A"},
            {"model": "onevision"},
            "USER: <image>\n ASSISTANT:[[ A<|im_end|>]]",
        ),
        (
            {"image": "a.jpg", "caption": "A"},
            {"model": "mistral3"},
            "user\n[image 64x48: 8 tokens]<|im_end|>",
        ),
    ],
    ids=["visualglm", "seq2seq", "text", "stock", "learned"],
)
def test_show_and_info_serve_every_recipe(tmp_path, run, row, options, expected):
    save_picture(tmp_path / "a.jpg")
    cache = build(tmp_path, [row], **{key: models.processor(family) for key, family in options.items()})
    assert expected in run("show", cache)
    assert "1 sample" in run("info", cache)
    run("show", cache, "--html", tmp_path / "page.html")
    assert ("data:image/jpeg" in (tmp_path / "page.html").read_text(encoding="utf-8")) == (
        "a.jpg" in row.values()
    )


def test_doctor_decodes_on_each_backend_and_recommends(visualglm_cache, run, backend, monkeypatch):
    monkeypatch.setattr("gpucache.cli._checks._SECONDS_MEASURED", 0.05)
    report = run("doctor", visualglm_cache)
    assert f"ok       backend {backend}" in report
    assert "Recommended: backend=" in report


def test_doctor_names_the_dali_that_suits_torch(run, monkeypatch):
    monkeypatch.setattr("gpucache.decode.backends.dali_install.missing", lambda: "DALI")
    monkeypatch.setattr("torch.version.cuda", "11.8")
    assert "pip install nvidia-dali-cuda110" in run("doctor")


def test_doctor_says_when_nothing_was_compiled(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "gpucache.decode._normalise", None)
    report = run("doctor")
    assert "install a C compiler" in report
    assert "ok       backend cpu" in report


@pytest.mark.slow
def test_the_benchmark_measures_every_contender(tmp_path, chat_cache):
    for arguments in (["--samples", 64], ["--cache", chat_cache]):
        table = python(
            "-m", "gpucache.bench", *arguments, "--rounds", 1, "--json", tmp_path / "out.json"
        ).stdout
        results = json.loads((tmp_path / "out.json").read_text())["results"]
        assert [row["name"] for row in results][:3] == ["eager dataset", "lazy DataLoader", "gpucache cpu"]
        assert all(
            row["name"] in table and row["peak_anonymous_mb"] > 50 and row["pixel_error_worst"] <= 1
            for row in results
        )


def test_the_benchmark_gives_medians_against_the_lazy_loader(visualglm_cache, tmp_path, monkeypatch):
    from gpucache.bench import compare

    rates = {"eager dataset": [9, 50, 60], "lazy DataLoader": [900, 100, 200], "gpucache cpu": [1, 700, 600]}
    monkeypatch.setattr(compare, "installed_backends", lambda: ["cpu"])
    monkeypatch.setattr(compare, "_run", lambda name, *_: {"images_per_second": rates[name].pop()})
    report = compare.compare(visualglm_cache, tmp_path, samples=4, batch_size=2, threads=1, rounds=3)
    assert [row["ratio"] for row in report["results"]] == [0.25, 1, 3]


def test_the_benchmarks_baselines_can_read_a_cache_of_pixels(visualglm_cache, tmp_path):
    from gpucache.bench.baselines import LazyDataset, export

    raw = CachedDataset(visualglm_cache)
    planes = CachedDataset(build_cache(visualglm_cache, out=tmp_path / "c", model="bytes", store="pixels"))
    pixels = raw.source.about.recipe.vision.pixels
    from_raw = LazyDataset(export(raw, tmp_path / "raw"), pixels)
    from_planes = LazyDataset(export(planes, tmp_path / "planes"), pixels)
    for number in range(len(raw)):
        (expected,), (found,) = from_raw[number], from_planes[number]
        assert (found - expected).abs().mean() * 255 * max(pixels.std) < 1


def test_a_cache_of_prompts_alone_can_be_measured(run, tmp_path, monkeypatch):
    from gpucache.bench import compare

    save_picture(tmp_path / "a.jpg")
    cache = build(tmp_path, [{"image": "a.jpg", "question": "What?"}], unanswered=True, recipe="chat")
    monkeypatch.setattr("gpucache.cli._checks._SECONDS_MEASURED", 0.01)
    assert "Recommended: backend=" in run("doctor", cache)
    monkeypatch.setattr(compare, "_run", lambda name, trial, scratch: trial.run())
    assert compare.compare(cache, tmp_path, samples=4, batch_size=1, threads=1, rounds=1)["images"] == 1
