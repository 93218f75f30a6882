import numpy as np
import pytest

from gpucache.builder.numbering import Numbering


@pytest.mark.parametrize("key_type", ["S16", "<i8"])
@pytest.mark.parametrize("seed", range(3))
def test_keys_are_numbered_as_a_dict_numbers_them(tmp_path, monkeypatch, seed, key_type):
    monkeypatch.setattr("gpucache.builder.numbering._ENTRIES_IN_MEMORY", 16)
    rng = np.random.default_rng(seed)
    # Mostly zero bytes, which NumPy's strings drop from their ends.
    pool = rng.choice(np.uint8([0, 0, 0, 1, 255]), (2000, np.dtype(key_type).itemsize))
    numbering, expected = Numbering(tmp_path), {}
    for size in rng.integers(0, 90, 60):
        keys = pool[rng.integers(0, len(pool), size)]
        numbers, is_first = numbering.number(keys.view(key_type).ravel())
        for key, number, first in zip(keys, numbers, is_first, strict=True):
            assert first == (key.tobytes() not in expected)
            assert number == expected.setdefault(key.tobytes(), len(expected))
    assert numbering.count == len(expected)
    assert not list(tmp_path.iterdir())
