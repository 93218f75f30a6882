import dataclasses

import numpy as np
import pytest
from PIL import Image

from examples.custom_recipe import Captioner
from gpucache import CachedDataset, Collator, GpuCachedLoader, ModelError
from gpucache.recipes import RowError, Tokens
from tests.support.data import build, levels, save_picture, visualglm_rows
from tests.support.own_recipes import Plain


def test_the_worked_example_gives_what_it_describes(tmp_path, backend):
    rows = visualglm_rows(tmp_path, 3)
    cache = build(tmp_path, rows, recipe=Captioner(), workers=2)
    (batch,) = GpuCachedLoader(
        cache, batch_size=3, shuffle=False, recipe=Captioner(), backend=backend, max_length=12, device="cpu"
    )
    assert batch["input_ids"].tolist() == [[300] * 9 + list("答".encode())] * 3
    assert batch["labels"].tolist() == [[-100] * 9 + list("答".encode())] * 3
    expected = np.asarray(Image.open(tmp_path / "2.jpg").resize((96, 96))).transpose(2, 0, 1) / 127.5 - 1
    assert levels(batch["pixel_values"][2], expected, 0.5) <= 1.0


def test_the_same_recipe_must_be_handed_to_the_loader(tmp_path):
    cache = build(tmp_path, visualglm_rows(tmp_path, 1), recipe=Captioner())
    for recipe in (None, Captioner(size=64)):
        with pytest.raises(ModelError, match="captioner"):
            GpuCachedLoader(cache, batch_size=1, recipe=recipe)


def first_batches(cache, recipe, **options):
    return [batch.sample_ids for batch in GpuCachedLoader(cache, recipe=recipe, batch_size=3, **options)]


def captions(folder, recipe, count=24):
    name = save_picture(folder / "a.jpg", 120, 120)
    return build(
        folder, [{"image": name, "caption": "x" * (1 + 7 * n % 23)} for n in range(count)], recipe=recipe
    )


def test_measure_may_return_narrow_integers(tmp_path):
    class Narrow(Plain):
        def measure(self, outline):
            sizes = super().measure(outline)
            return sizes._replace(cells=sizes.cells.astype(np.uint32), length=sizes.length.astype(np.uint32))

    cache, options = captions(tmp_path, Plain()), {"group_by_length": True, "rank": 0, "world_size": 2}
    assert first_batches(cache, Narrow(), **options) == first_batches(cache, Plain(), **options)


def test_a_dummy_is_made_only_when_a_batch_needs_it(tmp_path, monkeypatch):
    class Choosy(Plain):
        def image_geometry(self, height, width):
            if height < 100:
                raise RowError("too small", "use a larger one")
            return super().image_geometry(height, width)

    dataset = CachedDataset(captions(tmp_path, Choosy(), 2), recipe=Choosy())
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(Collator(dataset)(list(dataset))["input_ids"]) == 2


def test_a_field_that_is_not_compared_may_hold_anything(tmp_path):
    helper = dataclasses.make_dataclass("Helper", ["required"])
    fields = [("helper", type, dataclasses.field(default=helper, compare=False))]
    recipe = dataclasses.make_dataclass("Helped", fields, bases=(Plain,), frozen=True)()
    assert len(CachedDataset(captions(tmp_path, recipe, 2), recipe=recipe)) == 2


def test_a_segment_has_four_fields_and_a_limit_may_fall_inside_its_image():
    recipe = Plain(max_length=3)
    geometry = recipe.geometry(50, 50)
    ids, labels, geometries, attended = recipe.segment(Tokens([1, 300, 7, 8], [(2, 4)], [1]), [geometry])
    assert ids.tolist() == [1, 300, 300]
    assert labels.tolist() == [-100] * 3
    assert geometries == [geometry]
    assert attended
    assert recipe.geometry(50, 50) is geometry
