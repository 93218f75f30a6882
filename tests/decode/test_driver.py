"""A card that torch cannot use. torch really sees none here; only what the system reports is made up."""

import os

import pytest
import torch

from gpucache import CachedDataset, GpuCachedLoader, OptionError
from gpucache.cli import main
from gpucache.decode import driver
from tests.support import models

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use the GPU"),
    pytest.mark.filterwarnings("error:This machine has an NVIDIA GPU"),
]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(*, driver_cuda=None, torch_cuda="13.0", vendor="0x8086", kind="0x030200"):
        program = tmp_path / "nvidia-smi"
        banner = f"| NVIDIA-SMI 535.104.05   Driver Version: 535.104.05   CUDA Version: {driver_cuda}  |"
        program.write_text(f"#!/bin/sh\necho '{banner}'\n" if driver_cuda else "#!/bin/sh\nexit 9\n")
        program.chmod(0o755)
        card = tmp_path / "pci" / "0000:3b:00.0"
        card.mkdir(parents=True)
        (card / "vendor").write_text(vendor + "\n")
        (card / "class").write_text(kind + "\n")
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(driver, "_PCI_DEVICES", card.parent)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)

    return set_up


@pytest.mark.parametrize(
    ("state", "remedy"),
    [
        ({"driver_cuda": "12.2"}, r"built for CUDA 13.0, and the driver supports CUDA 12.2.*whl/cu126"),
        ({"driver_cuda": "11.8"}, "whl/cu118"),
        ({"driver_cuda": "13.1", "torch_cuda": None}, "CPU alone.*whl/cu130"),
        ({"driver_cuda": "12.2", "torch_cuda": "12.6"}, "CUDA_VISIBLE_DEVICES"),
        ({"vendor": "0x10de"}, "no working driver"),
    ],
)
def test_a_card_that_torch_cannot_use_is_named_with_its_remedy(visualglm_cache, machine, state, remedy):
    machine(**state)
    with pytest.warns(UserWarning, match=remedy):
        loader = GpuCachedLoader(visualglm_cache, batch_size=1)
    assert loader.device.type == "cpu"
    with pytest.raises(OptionError, match=remedy):
        GpuCachedLoader(visualglm_cache, batch_size=1, device="cuda")


@pytest.mark.parametrize("state", [{}, {"vendor": "0x10de", "kind": "0x060400"}], ids=["other", "a bridge"])
def test_a_machine_without_a_card_gets_no_warning(visualglm_cache, machine, state):
    machine(**state)
    assert GpuCachedLoader(visualglm_cache, batch_size=1).device.type == "cpu"


def test_choosing_the_cpu_or_hiding_the_cards_gets_no_warning(visualglm_cache, machine, monkeypatch):
    machine(driver_cuda="12.2")
    assert GpuCachedLoader(visualglm_cache, batch_size=1, device="cpu").device.type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert GpuCachedLoader(visualglm_cache, batch_size=1).device.type == "cpu"


def test_the_doctor_fails_torch_and_gives_the_command(machine, capsys):
    machine(driver_cuda="12.2")
    with pytest.warns(UserWarning, match="NVIDIA GPU"):
        main(["doctor"])
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("failed")]
    assert "whl/cu126" in line


def test_a_trainer_that_fell_back_to_the_cpu_warns_too(chat_cache, machine, tmp_path):
    model = models.text_model()
    from gpucache.integrations.transformers import CachedTrainer

    def train_loader(**options):
        arguments = models.hf.TrainingArguments(tmp_path / "out", report_to=[], **options)
        return CachedTrainer(model, arguments, train_dataset=CachedDataset(chat_cache)).get_train_dataloader()

    machine(driver_cuda="12.2")
    with pytest.warns(UserWarning, match="whl/cu126.*use_cpu"):
        train_loader()
    assert len(train_loader(use_cpu=True)) == 8
