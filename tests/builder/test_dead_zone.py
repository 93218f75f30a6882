import numpy as np
import pytest

from gpucache.builder.images.dead_zone import quantised_ycbcr

STEP = 40


@pytest.mark.parametrize(("steps", "kept_steps"), [(0.4, 0), (0.65, 0), (0.85, 1), (1.4, 1), (1.65, 2)])
def test_a_faint_wave_is_dropped_and_others_go_to_the_nearest_step(steps, kept_steps):
    """A grey wave of one of JPEG's frequencies, whose coefficient is 4 times its height."""
    y, x = np.indices((48, 16))
    wave = np.cos((2 * y + 1) * 3 * np.pi / 16) * np.cos((2 * x + 1) * 2 * np.pi / 16) * STEP / 4
    grey = np.rint(128 + steps * wave).astype(np.uint8)
    ycbcr = quantised_ycbcr(np.stack([grey] * 3, axis=-1), STEP, dead_zone=0.75)
    np.testing.assert_allclose(ycbcr[..., 0], 128 + kept_steps * wave, atol=0.51)
    assert (ycbcr[..., 1:] == 128).all()
