"""accelerate's DeepSpeed path, on the CPU. The test starts this same file under torchrun."""

import sys
from importlib.util import find_spec

import pytest

from gpucache import GpuCachedLoader
from tests.support.data import ROOT, torchrun


def prepare_as_the_manual_says(cache):
    import torch.distributed
    from accelerate import Accelerator, DeepSpeedPlugin

    torch.distributed.init_process_group("gloo")
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=0))
    loader = GpuCachedLoader(cache, batch_size=2, device="cpu")
    with pytest.raises(ValueError, match="train_micro_batch_size_per_gpu"):
        accelerator.prepare(loader)

    manual = (ROOT / "docs" / "trainers.md").read_text(encoding="utf-8")
    start = manual.index("if accelerator.state.deepspeed_plugin")
    exec(manual[start : manual.index("```", start)], {"accelerator": accelerator, "loader": loader})
    assert accelerator.prepare(loader) is loader
    print("prepared under", accelerator.distributed_type.value)


@pytest.mark.skipif(not (find_spec("deepspeed") and find_spec("accelerate")), reason="needs DeepSpeed")
def test_the_manuals_remedy_lets_prepare_take_the_loader(visualglm_cache, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    assert "prepared under DEEPSPEED" in torchrun("-m", __name__, visualglm_cache, ranks=1).stdout


if __name__ == "__main__":
    prepare_as_the_manual_says(sys.argv[1])
