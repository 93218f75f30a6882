import argparse

import pytest

from gpucache import OptionError
from gpucache.integrations.sat import CachedData
from tests.support.data import build, levels, visualglm_rows
from tests.support.visualglm import STD, GlmLikeTokenizer, reference_pixels, reference_tokens


def test_sats_own_loaders_give_visualglms_batches(tmp_path):
    pytest.importorskip("sat")
    from examples.visualglm_sat import batches

    tokenizer, sets = (
        GlmLikeTokenizer(),
        {"train": visualglm_rows(tmp_path, 10), "valid": visualglm_rows(tmp_path, 5, start=10)},
    )
    caches = [str(build(tmp_path, rows, out=name, model=tokenizer)) for name, rows in sets.items()]
    for decoded, rows in zip(batches(*caches), sets.values(), strict=True):
        assert sorted(sample for batch in decoded for sample in batch.sample_ids) == list(range(len(rows)))
        for batch in decoded:
            for sample, ids, labels, image in zip(
                batch.sample_ids, batch["input_ids"], batch["labels"], batch["image"].cpu(), strict=True
            ):
                assert (ids.tolist(), labels.tolist()) == reference_tokens(rows[sample], tokenizer, 64, 32)
                assert levels(image, reference_pixels(tmp_path / rows[sample]["img"]), STD) <= 1.0
            assert batch["pre_image"] == 6


def test_arguments_and_caches_that_do_not_fit_are_refused(visualglm_cache, tmp_path):
    cached = CachedData()
    with pytest.raises(OptionError, match="image_length"):
        cached.create_dataset_function(visualglm_cache, argparse.Namespace(image_length=64))
    cached.create_dataset_function(visualglm_cache, argparse.Namespace())
    with pytest.raises(OptionError, match="different models"):
        cached.create_dataset_function(
            build(tmp_path, visualglm_rows(tmp_path, 1), model=GlmLikeTokenizer()), argparse.Namespace()
        )
