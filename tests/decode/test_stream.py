"""The side stream and the threads that work on it."""

import pytest
import torch

from gpucache import GpuCachedLoader
from tests.support.data import build, save_picture


@pytest.mark.cuda
def test_batches_survive_a_busy_training_stream(tmp_path, backend):
    """Each batch is read behind slow kernels and dropped at once, so memory reused too early would show."""
    rows = [
        {"img": save_picture(tmp_path / f"{n}.jpg", 300, 400, n), "prompt": "p", "label": "l"}
        for n in range(64)
    ]
    loader = GpuCachedLoader(
        build(tmp_path, rows), batch_size=4, shuffle=False, backend=backend, device="cuda"
    )
    expected = [batch["image"].cpu() for batch in loader]
    weights, copies = torch.randn(4096, 4096, device="cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in loader:
            for _ in range(10):
                weights @ weights
            copies.append(batch["image"].clone())
    torch.cuda.synchronize()
    assert all((copy.cpu() - each).abs().mean() < 0.02 for copy, each in zip(copies, expected, strict=True))
