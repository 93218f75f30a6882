import gc
import itertools

import pytest

from gpucache import CachedDataset, Mixture
from gpucache.decode.jobs import EncodedImage
from gpucache.loading.reading import Reader


def images_alive():
    return sum(type(each) is EncodedImage for each in gc.get_objects())


@pytest.mark.parametrize("copies", [1, 2], ids=["a cache", "a mixture"])
def test_a_fetchs_images_are_not_all_made_at_its_start(visualglm_cache, copies):
    """So many objects that live so long bring on full garbage collections, which stop training too."""
    parts = [CachedDataset(visualglm_cache) for _ in range(copies)]
    reader = Reader((Mixture(parts) if copies > 1 else parts[0]).source, batch_size=1)
    steps = reader.read_from(reader.plan.start(0))
    gc.collect()
    before = images_alive()
    assert sum(1 for _ in itertools.islice(steps, 17)) == 17  # the last opens a fetch of 10 or more
    assert images_alive() - before <= 8
