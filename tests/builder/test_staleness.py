"""Changes that touch neither the rows' file nor the vocabulary, and that a rerun must still see."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

from gpucache import CachedDataset, ModelError, StaleCacheError
from gpucache._versions import transformers_version
from gpucache.builder import coordinator
from gpucache.builder.images import check
from tests.support import models
from tests.support.data import answers, build, contents, rejections, save_picture, write_jsonl

needs_templates = pytest.mark.skipif(transformers_version() < (4, 38), reason="needs chat templates")


def captions(*names):
    return [{"image": name, "caption": "c"} for name in names]


def pictures(cache):
    return [images for *_, images in contents(cache)]


@needs_templates
@pytest.mark.parametrize("row", [{"response": "a <猫> b"}, {"response": "b", "tools": [{"name": "<猫>"}]}])
def test_an_added_token_counts_only_if_the_text_holds_it(tmp_path, row):
    tokenizer = models.tokenizer()
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "p", "id": "<other>", **row}])
    cache = build(tmp_path, data, model=tokenizer)
    tokenizer.add_tokens(["<other>"])
    assert len(CachedDataset(build(tmp_path, data, model=tokenizer), processor=tokenizer)) == 1
    tokenizer.add_tokens(["<猫>"])
    with pytest.raises(StaleCacheError, match="the token <猫>"):
        build(tmp_path, data, model=tokenizer)
    with pytest.raises(ModelError, match="the token <猫>"):
        CachedDataset(cache, processor=tokenizer)


@needs_templates
def test_another_end_token_counts_where_the_template_writes_it(tmp_path):
    tokenizer = models.tokenizer(["</s>"], chat_template=models.VICUNA)
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "p", "response": "r"}])
    cache = build(tmp_path, data, model=tokenizer)
    tokenizer.eos_token = "</s>"
    with pytest.raises(StaleCacheError, match=r"eos_token \(was <\|im_end\|>, now </s>\)"):
        build(tmp_path, data, model=tokenizer)
    with pytest.raises(ModelError, match="eos_token"):
        CachedDataset(cache, processor=tokenizer)


def test_the_second_link_to_an_image_is_replaced(tmp_path):
    save_picture(tmp_path / "real.jpg")
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / name).symlink_to("real.jpg")
    data = write_jsonl(tmp_path / "a.jsonl", captions("a.jpg", "b.jpg"))
    build(tmp_path, data)
    (tmp_path / "b.jpg").unlink()
    save_picture(tmp_path / "b.jpg", seed=1)
    assert pictures(build(tmp_path, data))[1] == [(tmp_path / "b.jpg").read_bytes()]


def test_an_image_appears_in_a_place_that_is_tried_earlier(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", captions(save_picture(tmp_path / "a.jpg")))
    build(tmp_path, data, media_dir=tmp_path / "media")
    save_picture(tmp_path / "media/a.jpg", seed=1)
    with pytest.raises(StaleCacheError, match=r"media/a\.jpg has changed"):
        build(tmp_path, data, media_dir=tmp_path / "media")


def test_the_command_is_run_from_another_folder(tmp_path, monkeypatch):
    data = write_jsonl(tmp_path / "a.jsonl", captions("a.jpg"))
    for seed, name in enumerate(("one", "two")):
        save_picture(tmp_path / name / "a.jpg", seed=seed)
    monkeypatch.chdir(tmp_path / "one")
    build(tmp_path, data)
    monkeypatch.chdir(tmp_path / "two")
    with pytest.raises(StaleCacheError, match=r"two/a\.jpg has changed"):
        build(tmp_path, data)


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_builder_that_has_waited_never_gets_anothers_rows(tmp_path, monkeypatch, capsys, overwrite):
    def rows(word):
        return iter([{"prompt": "p", "response": word}])

    owning = coordinator.owning

    def after_another(word):
        def wait(folder):
            monkeypatch.setattr(coordinator, "owning", owning)
            build(tmp_path, rows(word), overwrite=True)
            return owning(folder)

        monkeypatch.setattr(coordinator, "owning", wait)

    after_another("same")
    assert answers(build(tmp_path, rows("same"), overwrite=overwrite, quiet=False)) == ["same"]
    assert "up to date" in capsys.readouterr().out
    after_another("theirs")
    if overwrite:
        assert answers(build(tmp_path, rows("ours"), overwrite=True)) == ["ours"]
    else:
        with pytest.raises(StaleCacheError, match="row 1"):
            build(tmp_path, rows("ours"))


@pytest.mark.parametrize("is_embedded", [False, True])
def test_an_image_that_memory_did_not_suffice_for_is_tried_again(tmp_path, monkeypatch, is_embedded):
    def run():
        image = (tmp_path / "b.png").read_bytes() if is_embedded else "b.png"
        rows = iter(captions("a.jpg", image))
        return build(tmp_path, rows, media_dir=tmp_path, fingerprint="v1", max_rejected=1)

    def run_out(*_):
        raise MemoryError

    save_picture(tmp_path / "a.jpg")
    save_picture(tmp_path / "b.png", kind="PNG")
    with monkeypatch.context() as patch:
        patch.setattr(check, "_through_pillow", run_out)
        assert "fewer --workers" in rejections(run())[0]["reason"]
    assert len(contents(run())) == 2


def test_heic_images_join_once_their_reader_is_installed(tmp_path, monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.new("RGB", (64, 64))).save(tmp_path / "b.heic")
    data = write_jsonl(tmp_path / "a.jsonl", captions(save_picture(tmp_path / "a.jpg"), "b.heic"))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pillow_heif", None)
        patch.setattr(check, "_formats", lambda: ["JPEG"])
        assert "pillow-heif" in rejections(build(tmp_path, data, max_rejected=1))[0]["reason"]
    assert len(contents(build(tmp_path, data))) == 2


def test_deep_tiffs_give_their_picture_or_a_rejection(tmp_path):
    ramp = np.tile(np.arange(201), (40, 1))
    for name, value in (("nan", np.nan), ("inf", np.inf)):
        Image.fromarray(np.where(ramp == 7, value, ramp / 200).astype(np.float32)).save(
            tmp_path / f"{name}.tif"
        )
    Image.fromarray(ramp.astype(np.int32)).save(tmp_path / "int.tif")
    cache = build(tmp_path, captions("nan.tif", "inf.tif", "int.tif"), max_rejected=1)
    assert ["NaN or infinite" in each["reason"] for each in rejections(cache)] == [True, True]
    ((stored,),) = pictures(cache)
    assert np.array_equal(Image.open(io.BytesIO(stored)), ramp)
