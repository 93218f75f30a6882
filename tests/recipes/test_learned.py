"""The general path, against every processor that the installed transformers can make offline."""

import functools
import pickle
import re
import threading

import pytest
import torch
from PIL import Image

from gpucache import CachedDataset, GpuCachedLoader, GpuCacheError, ModelError, OptionError, StaleCacheError
from gpucache.builder.tokens.comparison import with_pillow_backend
from gpucache.cli import main
from gpucache.store.manifest import read_manifest
from tests.support import models
from tests.support.data import ROOT, build, levels, rejections, save_picture
from tests.support.stock import conversations, stock_batch

SIZES = [[(40, 52), (333, 500)], [], [(700, 260)], [(150, 151), (64, 900)]]
TABLE_ROWS = {"recipe": "A recipe", "learned": "The general path", "stock": "The slow path", None: "Refused"}
CHECKED_WITH = "5.27"


def rows_with_pictures(folder):
    rows = []
    for number, sizes in enumerate(SIZES):
        names = [
            save_picture(folder / f"{number}-{n}.png", *size, n, kind="PNG") for n, size in enumerate(sizes)
        ]
        parts = [part for _ in names for part in ({"type": "text", "text": "so\n"}, {"type": "image"})]
        question = {"role": "user", "content": [*parts, {"type": "text", "text": "\nwhat is this"}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": "a cat"}]}
        rows.append({"messages": [question, answer], "images": names})
    return rows


def assert_same_but_for_padding(ours, theirs, *, pixel_tolerance):
    assert ours.keys() == {*theirs, "labels"}
    width = theirs["input_ids"].shape[1]
    assert not ours["attention_mask"][:, width:].any()
    for key, value in theirs.items():
        own, stock = torch.as_tensor(ours[key]), torch.as_tensor(value)
        if stock.is_floating_point():
            stock = stock.float()  # the loader's dtype
        if own.shape == ours["input_ids"].shape:
            own = own[:, :width]
        assert (own.shape, own.dtype) == (stock.shape, stock.dtype), key
        if stock.is_floating_point():
            assert not stock.numel() or levels(own, stock, std=0.5) <= pixel_tolerance, key
        else:
            assert torch.equal(own, stock), key


@functools.cache
def table_in_the_manual():
    manual = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    lines = {name: re.search(rf"^\| \[?{name}.*", manual, re.MULTILINE)[0] for name in TABLE_ROWS.values()}
    return {kind: name for name, line in lines.items() for kind in re.findall(r"`([\w.-]+)`", line)}


def model_types():
    import transformers

    if not transformers.__version__.startswith("5."):
        return []
    from tests.support.every_processor import MODEL_TYPES

    return MODEL_TYPES


def has_the_manuals_transformers():
    import transformers

    return transformers.__version__.startswith(CHECKED_WITH)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", model_types())
def test_every_type_gives_the_stock_batch_or_says_that_it_cannot(tmp_path, model_type):
    from tests.support.every_processor import make_processor

    if model_type == "smolvlm":
        pytest.importorskip("num2words")
    try:
        processor = make_processor(model_type)
    except (KeyError, ImportError):
        assert model_type not in table_in_the_manual() or not has_the_manuals_transformers()
        pytest.skip("its processor cannot be made offline")
    (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    processor.tokenizer.name_or_path = str(tmp_path)
    rows = rows_with_pictures(tmp_path)

    path = None
    try:
        cache = build(tmp_path, rows, model=processor, max_rejected=0)
        path = read_manifest(cache).recipe.removeprefix("chat/")
    except GpuCacheError:
        pass
    if path not in (None, "stock"):
        lengths = (
            CachedDataset(cache).source.sizes(torch.arange(len(rows)).numpy()).length
        )  # with no processor
        # A recipe's reference is Pillow. An older torchvision has no Lanczos filter.
        reference = processor if path == "learned" else with_pillow_backend(processor)
        for batch in GpuCachedLoader(cache, batch_size=2, shuffle=False, processor=processor, device="cpu"):
            stock = stock_batch(
                reference, [rows[number] for number in batch.sample_ids], tmp_path, multiple=None
            )
            assert_same_but_for_padding(batch, stock, pixel_tolerance=0.01 if path == "learned" else 1.0)
            assert lengths[batch.sample_ids].tolist() == stock["attention_mask"].sum(1).tolist()
    if has_the_manuals_transformers():
        assert table_in_the_manual().get(model_type) == TABLE_ROWS.get(path, TABLE_ROWS["recipe"])


def test_at_least_sixty_types_have_known_lengths():
    known = [kind for kind, row in table_in_the_manual().items() if row in ("A recipe", "The general path")]
    assert len(known) >= 60
    assert set(known) <= set(model_types()) or not has_the_manuals_transformers()


@pytest.mark.parametrize(
    ("family", "settings"),
    [("mistral3", {}), ("llava_next", {}), ("gemma3", {"resample": 0}), ("qwen2", {"resample": 0})],
)
def test_batches_equal_the_stock_processors_on_both_backends(tmp_path, family, settings, backend):
    processor, rows = (
        models.processor(family, **settings),
        conversations(tmp_path, 9, seed=1, sizes=[(3, 3), (9, 700)]),
    )
    cache = build(tmp_path, rows, model=processor, max_rejected=0, workers=2)
    assert read_manifest(cache).recipe == "chat/learned"
    dataset = pickle.loads(pickle.dumps(CachedDataset(cache, processor=processor)))
    loader = GpuCachedLoader(dataset, batch_size=3, backend=backend, device="cpu", group_by_length=True)
    for batch in loader:
        stock = stock_batch(processor, [rows[number] for number in batch.sample_ids], tmp_path, multiple=None)
        assert_same_but_for_padding(batch, stock, pixel_tolerance=0.5)
    assert loader.backend == backend


def test_lengths_serve_info_and_equal_shapes_and_only_pixels_need_the_processor(tmp_path, capsys):
    processor = models.processor("mistral3")
    cache = build(tmp_path, conversations(tmp_path, 12, seed=2, sizes=[]), model=processor, quiet=False)
    assert "processor=processor" in capsys.readouterr().out
    assert main(["info", str(cache)]) == main(["show", str(cache)]) == main(["verify", str(cache)]) == 0
    assert "tokens a sample" in capsys.readouterr().out
    ranks = [
        GpuCachedLoader(cache, batch_size=1, rank=rank, world_size=2, processor=processor) for rank in (0, 1)
    ]
    for one, other in zip(*ranks, strict=True):
        assert one["input_ids"].shape == other["input_ids"].shape
        assert "pixel_values" in one
    with pytest.raises(ModelError, match="processor="):
        GpuCachedLoader(cache, batch_size=1)
    with pytest.raises(OptionError, match="stock processor"):
        build(tmp_path, cache, out="fit", model=processor, store="fit")


def test_an_extended_cache_knows_the_new_sizes_and_other_settings_make_it_stale(tmp_path):
    processor, rows = models.processor("mistral3"), conversations(tmp_path, 8, seed=3, sizes=[])
    build(tmp_path, rows[:4], model=processor)
    cache = build(tmp_path, rows, model=processor)
    (batch,) = GpuCachedLoader(cache, batch_size=8, shuffle=False, processor=processor, device="cpu")
    assert_same_but_for_padding(
        batch, stock_batch(processor, rows, tmp_path, multiple=None), pixel_tolerance=0.5
    )
    larger = models.processor("mistral3", size={"longest_edge": 280})
    with pytest.raises(StaleCacheError, match="image_token_counts"):
        build(tmp_path, rows, model=larger)
    with pytest.raises(ModelError, match="image_token_counts"):
        CachedDataset(cache, processor=larger)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_batch_whose_tokens_are_not_the_stored_ones_is_an_error(tmp_path, batch_size):
    processor = models.processor("mistral3")
    cache = build(tmp_path, conversations(tmp_path, 4, seed=3, sizes=[]), model=processor)
    loader = GpuCachedLoader(cache, batch_size=batch_size, processor=processor)
    processor.image_processor.size = type(processor.image_processor.size)(longest_edge=56)
    with pytest.raises(ModelError, match=r"pictures of \d+ x \d+.*--overwrite"):
        list(loader)


def test_threads_run_the_processor_at_once(tmp_path, monkeypatch):
    processor = models.processor("mistral3")
    rows = [{"image": save_picture(tmp_path / f"{n}.jpg", seed=n), "caption": "a cat"} for n in range(4)]
    loader = GpuCachedLoader(
        build(tmp_path, rows, model=processor), batch_size=1, num_threads=2, processor=processor
    )
    kind, both_inside = type(processor.image_processor), threading.Barrier(2, timeout=60)
    preprocess = kind.preprocess

    def meeting(*arguments, **options):
        both_inside.wait()
        return preprocess(*arguments, **options)

    monkeypatch.setattr(kind, "preprocess", meeting)
    assert sorted(batch.sample_ids[0] for batch in loader) == [0, 1, 2, 3]


def test_a_size_that_the_processor_refuses_is_rejected_at_build_time(tmp_path):
    rows = [
        {"image": save_picture(tmp_path / f"{width}.jpg", 1, width), "caption": "a line"}
        for width in (100, 300)
    ]
    cache = build(tmp_path, rows, model=models.processor("qwen2", resample=0), max_rejected=1)
    assert [(each["row"], each["reason"][:24]) for each in rejections(cache)] == [
        (2, "refused by the processor")
    ]


@pytest.mark.parametrize("settings", [{}, {"resample": 0}])
def test_gemmas_image_token_in_a_users_text_stays_text_and_gets_no_newlines(tmp_path, settings):
    processor = models.processor("gemma3", **settings)
    row = {
        "image": save_picture(tmp_path / "a.jpg"),
        "prompt": "<image>say <start_of_image>",
        "response": "no",
    }
    (item,) = CachedDataset(build(tmp_path, [row], model=processor))
    image = "\n\n<start_of_image>" + "<image_soft_token>" * 4 + "<end_of_image>\n\n"
    assert f"user\n{image}say <start_of_image><|im_end|>" in processor.tokenizer.decode(item["input_ids"])
    assert item["input_ids"].tolist().count(processor.tokenizer.boi_token_id) == 1


def test_paligemma_is_refused_because_it_would_see_its_answer(tmp_path):
    models.processor("llava")  # skips where transformers is too old
    from tests.support.every_processor import make_processor

    processor = make_processor("paligemma")
    stock = processor(text="<image>what? a cat", images=Image.new("RGB", (9, 9)), return_tensors="pt")
    assert not stock["token_type_ids"].any()  # so all of it would attend both ways
    with pytest.raises(ModelError, match="would see its own answer"):
        build(tmp_path, rows_with_pictures(tmp_path), model=processor)
