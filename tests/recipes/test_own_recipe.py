import numpy as np
import pytest
from PIL import Image

from examples.custom_recipe import Captioner
from gpucache import GpuCachedLoader, ModelError
from tests.support.data import build, levels, visualglm_rows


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
