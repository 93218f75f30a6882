"""Each vision family against its stock processor and a tiny random model."""

import random
import warnings

import numpy as np
import pytest
import torch

from gpucache import CachedDataset, GpuCachedLoader, ModelError, OptionError
from gpucache.store.manifest import read_manifest
from tests.support import models
from tests.support.data import build, levels, rejections, save_picture
from tests.support.stock import conversations, expected_text, stock_batch, supervised_text

FAMILIES = ["qwen2", "qwen2.5", "qwen3", "smolvlm", "llava", "gemma3", "gemma4", "glm4v", "internvl"]
ONE_OF_EACH = ["qwen2", *FAMILIES[3:]]
SETTINGS = [(family, {}) for family in FAMILIES] + [
    ("smolvlm", {"do_image_splitting": False}),
    ("smolvlm", {"size": {"longest_edge": 100}, "resample": 2}),
    ("llava", {"size": {"shortest_edge": 70}, "do_normalize": False}),
    ("gemma3", {"size": {"height": 42, "width": 70}}),
    ("gemma4", {"do_normalize": True, "image_mean": [0.2, 0.5, 0.7], "image_std": [0.5, 0.3, 0.2]}),
    ("glm46v", {}),
    ("internvl", {"min_patches": 2, "max_patches": 12}),
    ("internvl", {"max_patches": 1}),
]
ANSWER_FRAMES = {
    "smolvlm": (" ", "<end_of_utterance>\n"),
    "llava": (" ", "<|im_end|>"),
}


def image_errors(ours, theirs, processor):
    """For each image, tile or run of patches."""
    images = processor.image_processor
    std = images.image_std if images.do_normalize else 1
    if "image_grid_thw" in theirs:
        pieces = [
            batch["pixel_values"].split(theirs["image_grid_thw"].prod(1).tolist()) for batch in (ours, theirs)
        ]
    elif "image_position_ids" in theirs:
        real = theirs["image_position_ids"][..., 0] >= 0
        assert not ours["pixel_values"].cpu()[~real].any()
        pieces = [batch["pixel_values"].cpu()[real].split(real.sum(1).tolist()) for batch in (ours, theirs)]
    else:
        pieces = [batch["pixel_values"].flatten(0, -4) for batch in (ours, theirs)]
    return [levels(a.float().cpu(), b, std) for a, b in zip(*pieces, strict=True) if b.any() or a.any()]


def compare_with_stock(folder, processor, rows, /, **options):
    """Asserts that all but the pixels are equal, and returns their errors."""
    errors = []
    for batch in GpuCachedLoader(folder / "cache", batch_size=3, **{"device": "cpu", **options}):
        stock = stock_batch(processor, [rows[number] for number in batch.sample_ids], folder)
        assert batch.keys() == {*stock, "labels"}
        for key, value in stock.items():
            assert batch[key].shape == value.shape, key
            assert batch[key].dtype == value.dtype, key
            assert key == "pixel_values" or torch.equal(batch[key].cpu(), value), key
        errors += image_errors(batch, stock, processor) if "pixel_values" in stock else []
    return errors


@pytest.mark.parametrize(("family", "settings"), SETTINGS)
def test_batches_equal_the_stock_processors(tmp_path, family, settings, pixel_backend):
    processor, rows = models.processor(family, **settings), conversations(tmp_path, 16, seed=len(family))
    cache = build(tmp_path, rows, model=processor, max_rejected=0)
    assert read_manifest(cache).recipe not in ("chat/learned", "chat/stock")
    errors = compare_with_stock(tmp_path, processor, rows, backend=pixel_backend)
    assert np.mean(errors) <= 0.5
    assert max(errors) <= 1.0


@pytest.mark.cuda
@pytest.mark.parametrize("family", FAMILIES)
def test_batches_on_a_gpu_equal_the_stock_processors(tmp_path, family, backend):
    processor, rows = models.processor(family), conversations(tmp_path, 16, seed=0)
    build(tmp_path, rows, model=processor)
    errors = compare_with_stock(tmp_path, processor, rows, backend=backend, device="cuda")
    assert np.mean(errors) <= 1.5
    assert max(errors) <= 3.0


def test_geometry_equals_the_stock_rules_over_many_sizes():
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    from gpucache.recipes.compose import make_recipe

    smolvlm = models.processor("smolvlm", size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    tiles, qwen = (
        make_recipe("chat", smolvlm).training,
        make_recipe("chat", models.processor("qwen2")).training,
    )
    rng = random.Random(0)
    for height, width in [
        (int(2 ** rng.uniform(5, 12.5)), int(2 ** rng.uniform(5, 12.5))) for _ in range(3000)
    ]:
        assert qwen.geometry(height, width).views[0][:2] == smart_resize(
            height, width, 28, 56 * 56, 200 * 200
        )
        _, rows, columns = smolvlm.image_processor.get_number_of_image_patches(height, width, {})
        assert tiles.geometry(height, width).views[0][:2] == (rows * 512, columns * 512)


def test_the_newer_families_geometry_equals_the_stock_rules_over_many_sizes():
    from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size
    from transformers.models.glm4v.image_processing_glm4v import smart_resize
    from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

    from gpucache.recipes.compose import make_recipe

    gemma, glm, intern = (
        make_recipe("chat", processor).training
        for processor in (
            models.processor("gemma4", patch_size=16, max_soft_tokens=280),
            models.processor("glm4v"),
            models.processor("internvl", size={"height": 448, "width": 448}, max_patches=12),
        )
    )
    rng = random.Random(0)
    sizes = [(int(2 ** rng.uniform(0, 12.5)), int(2 ** rng.uniform(0, 12.5))) for _ in range(3000)]
    for height, width in [*sizes, *((edge * k, edge * 2) for edge in range(100, 900, 7) for k in (1, 2, 3))]:
        expected = get_aspect_ratio_preserving_size(height, width, 16, 2520, 3)
        assert gemma.geometry(height, width).views[0].size == expected
        assert gemma.geometry(height, width).length >= gemma.dummy().geometries[0].length
        across, down = get_optimal_tiled_canvas((height, width), (448, 448), 1, 12)
        assert intern.geometry(height, width).views[0].size == (down * 448, across * 448)
        if max(height, width) < 190 * min(height, width):
            expected = smart_resize(2, height, width, min_pixels=2 * 56 * 56, max_pixels=2 * 200 * 200)
            assert glm.geometry(height, width).views[0].size == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_labels_are_the_assistants_turns(tmp_path, family):
    processor, rows = models.processor(family), conversations(tmp_path, 10, seed=1, sizes=[])
    (batch,) = GpuCachedLoader(build(tmp_path, rows, model=processor), batch_size=10, shuffle=False)
    frame = ANSWER_FRAMES.get(family, ("", "<|im_end|>\n"))
    for row, ids, labels in zip(rows, batch["input_ids"], batch["labels"], strict=True):
        assert supervised_text(processor.tokenizer, labels) == expected_text(row, *frame)
        assert torch.equal(labels[labels != -100], ids[labels != -100])
    assert batch.num_tokens == (batch["labels"] != -100).sum()


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_logits_agree_with_the_stock_batch_and_not_with_swapped_images(tmp_path, family, backend):
    processor, model = models.processor(family), models.model(family)
    rows = [row for row in conversations(tmp_path, 6, seed=2, sizes=[(90, 90)] * 30) if row["images"]]
    cache = build(tmp_path, rows, model=processor)
    (batch,) = GpuCachedLoader(cache, batch_size=9, shuffle=False, backend=backend, device="cpu")
    names = [name for row in rows for name in row["images"]]
    swapped = [{**row, "images": [names[names.index(name) - 1] for name in row["images"]]} for row in rows]
    ours, real = model(**batch).logits, batch["attention_mask"].bool()
    stock, control = (
        (model(**stock_batch(processor, each, tmp_path)).logits - ours)[real].abs().max()
        for each in (rows, swapped)
    )
    assert stock < control / 10
    assert stock < (0.25 if backend == "dali" else 0.05)  # DALI treats a picture's edge otherwise


@pytest.mark.hub
@pytest.mark.slow
@torch.no_grad()
def test_loss_on_the_real_smolvlm_is_within_one_percent_of_stock(tmp_path, from_hub):
    from PIL import Image, ImageDraw, ImageFont
    from transformers import AutoModelForImageTextToText, AutoProcessor

    name, words = "HuggingFaceTB/SmolVLM-256M-Instruct", ["HELLO", "TIGER"]
    processor, model = (
        from_hub(AutoProcessor, name, backend="pil"),
        from_hub(AutoModelForImageTextToText, name, dtype=torch.float32),
    )
    for word in words:
        sign = Image.new("RGB", (900, 220), "gold")
        ImageDraw.Draw(sign).text((130, 20), word, fill="navy", font=ImageFont.load_default(170))
        sign.save(tmp_path / f"{word}.jpg")
    question = {
        "role": "user",
        "content": [{"type": "image"}, {"type": "text", "text": "What does the sign say?"}],
    }
    row = {
        "messages": [question, {"role": "assistant", "content": [{"type": "text", "text": "HELLO."}]}],
        "images": ["HELLO.jpg"],
    }
    cache = build(tmp_path, [row], model=name)
    ours = {
        backend: next(iter(GpuCachedLoader(cache, batch_size=1, backend=backend, device="cpu")))
        for backend in ("cpu", "dali")
    }
    labels = ours["cpu"]["labels"]
    assert supervised_text(processor.tokenizer, labels[0]) == " HELLO.<end_of_utterance>\n"
    stock, control = (
        model(**stock_batch(processor, [{**row, "images": [f"{word}.jpg"]}], tmp_path), labels=labels).loss
        for word in words
    )
    for backend, batch in ours.items():
        assert abs(model(**batch).loss / stock - 1) < 0.01, backend
    assert abs(control / stock - 1) > 0.01


@pytest.mark.hub
def test_batches_equal_the_real_smolvlm_processors(tmp_path, from_hub, backend):
    from transformers import AutoProcessor

    processor = from_hub(AutoProcessor, "HuggingFaceTB/SmolVLM-256M-Instruct", backend="pil")
    rows = conversations(tmp_path, 2, seed=5, sizes=[(1300, 2300), (333, 500), (500, 100)])
    build(tmp_path, rows, model=processor)
    errors = compare_with_stock(tmp_path, processor, rows, backend=backend)
    assert np.mean(errors) <= 0.5
    assert max(errors) <= 1.0


def test_the_pixel_budget_changes_with_no_rebuild(tmp_path):
    rows = conversations(tmp_path, 6, seed=3)
    build(tmp_path, rows, model=models.processor("qwen2"))
    smaller = models.processor("qwen2", size={"shortest_edge": 56 * 56, "longest_edge": 9000})
    assert max(compare_with_stock(tmp_path, smaller, rows, max_pixels=9000, processor=smaller)) <= 1.0
    with pytest.raises(ModelError, match="Pass max_pixels=9000"):
        CachedDataset(tmp_path / "cache", processor=smaller)


def test_a_raised_pixel_budget_leaves_out_what_max_length_now_cuts_inside_an_image(tmp_path):
    names = [save_picture(tmp_path / f"{edge}.jpg", edge, edge) for edge in (56, 560)]
    rows = [{"image": name, "prompt": "p", "response": "r"} for name in names]
    cache = build(tmp_path, rows, recipe="chat", max_pixels=56 * 56)
    assert len(CachedDataset(cache, max_length=100)) == 2
    with pytest.warns(UserWarning, match="1 samples"):
        dataset = CachedDataset(cache, max_length=100, max_pixels=560 * 560)  # 400 tokens for the second
    assert [item["sample_id"] for item in dataset] == [0]


def test_settings_are_overridden_on_a_copy(tmp_path):
    processor, rows = models.processor("smolvlm"), conversations(tmp_path, 4, seed=3)
    build(tmp_path, rows, model=processor, processor_options={"do_image_splitting": False})
    assert processor.image_processor.do_image_splitting
    unsplit = models.processor("smolvlm", do_image_splitting=False)
    assert max(compare_with_stock(tmp_path, unsplit, rows, processor=processor)) <= 1.0
    with pytest.raises(OptionError, match="do_magic"):
        build(tmp_path, rows, model=processor, processor_options={"do_magic": True})


@pytest.mark.parametrize(
    ("family", "option"), [("internvl", {"crop_to_patches": False}), ("gemma3", {"do_pan_and_scan": True})]
)
def test_a_setting_that_the_processor_would_overrule_is_refused(tmp_path, family, option):
    processor = models.processor(family)
    if not option.keys() <= getattr(processor, "images_kwargs", {}).keys():
        pytest.skip("this transformers does not show a processor's own arguments")
    with pytest.raises(OptionError, match=f"{next(iter(option))} would have no effect"):
        build(tmp_path, conversations(tmp_path, 1, seed=0), model=processor, processor_options=option)


@pytest.mark.parametrize(("store", "mean", "worst"), [("fit", 2.0, 3.5), ("pixels", 0.5, 1.0)])
@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_store_keeps_the_geometry_of_the_original_size(tmp_path, family, backend, store, mean, worst):
    processor, rows = (
        models.processor(family),
        conversations(tmp_path, 5, seed=4, sizes=[(700, 911), (1000, 333), (401, 600)]),
    )
    build(tmp_path, rows, model=processor, store=store)
    errors = compare_with_stock(tmp_path, processor, rows, backend=backend)
    assert np.mean(errors) <= mean
    assert max(errors) <= worst


@pytest.mark.parametrize("family", ["qwen2", "gemma4", "llava"])
@pytest.mark.parametrize("store", ["raw", "pixels"])
def test_half_precision_is_float32_rounded_once(tmp_path, family, store):
    cache = build(tmp_path, conversations(tmp_path, 3, seed=4), model=models.processor(family), store=store)
    whole, half = (
        next(iter(GpuCachedLoader(cache, batch_size=3, device="cpu", dtype=dtype)))["pixel_values"]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert torch.equal(half, whole.bfloat16())


@pytest.mark.parametrize("store", ["fit", "pixels"])
def test_shrunk_images_refuse_a_larger_budget(tmp_path, store):
    cache = build(
        tmp_path,
        conversations(tmp_path, 3, seed=4),
        model=models.processor("qwen2"),
        store=store,
        max_pixels=9000,
    )
    assert len(CachedDataset(cache, max_pixels=5000)) == 3
    with pytest.raises(OptionError, match=f"9,000.*--store {store}"):
        CachedDataset(cache, max_pixels=9001)


def test_an_aspect_ratio_that_qwen_refuses_is_rejected_at_build_time(tmp_path):
    rows = [
        {"image": save_picture(tmp_path / f"{width}.jpg", 1, width), "caption": "a line"}
        for width in (200, 300)
    ]
    cache = build(tmp_path, rows, model=models.processor("qwen2"), max_rejected=1)
    assert [(each["row"], each["reason"][:20]) for each in rejections(cache)] == [(2, "extreme aspect ratio")]


@pytest.mark.parametrize("family", [*ONE_OF_EACH, "mistral3"])
def test_every_max_length_cuts_outside_images_or_leaves_the_sample_out(tmp_path, family):
    processor = models.processor(family)
    cache = build(tmp_path, conversations(tmp_path, 8, seed=6, sizes=[(60, 90)] * 40), model=processor)
    whole = list(CachedDataset(cache))
    opening = {"qwen2": "<|vision_start|>", "glm4v": "<|begin_of_image|>"}.get(family)
    marker = opening and processor.tokenizer.convert_tokens_to_ids(opening)
    for limit in range(30, max(len(item["input_ids"]) for item in whole) + 2):
        expected = {}
        for item in whole:
            ids, places, at = item["input_ids"].tolist(), [], 0
            for span in (image.geometry.ids.tolist() for image in item["images"]):
                at = next(n for n in range(at, len(ids)) if ids[n : n + len(span)] == span) + len(span)
                places.append((at - len(span) - (ids[at - len(span) - 1] == marker), at))
            if (item["labels"][:limit] != -100).any() and not any(
                start < limit < end for start, end in places
            ):
                expected[item["sample_id"]] = ids[:limit], sum(end <= limit for _, end in places)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                dataset = CachedDataset(cache, max_length=limit)
            except OptionError:
                assert not expected
                continue
        items = list(dataset)
        assert {
            item["sample_id"]: (item["input_ids"].tolist(), len(item["images"])) for item in items
        } == expected
        assert dataset.left_out == 8 - len(expected)
        advises_fewer_pixels = [
            "max_pixels" in str(each.message) for each in warned if each.category is UserWarning
        ]
        assert advises_fewer_pixels == [family.startswith(("qwen", "glm"))] * (len(expected) < 8)
        sizes = dataset.source.sizes(np.array(list(expected)))
        assert sizes.length.tolist() == [len(ids) for ids, _ in expected.values()]
        assert sizes.supervised.tolist() == [(item["labels"] != -100).sum() for item in items]
