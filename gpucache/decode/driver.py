"""What the machine has of NVIDIA's, whatever torch sees, and which torch would suit it."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None if there is no working driver."""
    try:
        output = subprocess.run(["nvidia-smi"], capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    match = re.search(r"CUDA[A-Z ]* Version: *(\d+)\.(\d+)", output)
    return (int(match[1]), int(match[2])) if match else None


def torch_install_command(driver: tuple[int, int]) -> str:
    if driver >= (13, 0):
        build = "cu130"
    elif driver >= (12, 0):
        build = "cu126"
    else:
        build = "cu118"
    return f"pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{build}"


def why_the_gpu_is_unused() -> str | None:
    """The cause and its remedy, if there is an NVIDIA card that torch cannot use and nobody has hidden."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    driver = driver_cuda()
    if driver is None:
        if _has_card():
            return "nvidia-smi finds no working driver. Install one, or start the container with --gpus all"
        return None
    supported = f"the driver supports CUDA {driver[0]}.{driver[1]}"
    if torch.version.cuda is None:
        return (
            f"this torch is built for the CPU alone, and {supported}. Run `{torch_install_command(driver)}`"
        )
    torch_major = int(torch.version.cuda.split(".")[0])
    if torch_major > driver[0]:
        return (
            f"this torch is built for CUDA {torch.version.cuda}, and {supported}. "
            f"Run `{torch_install_command(driver)}`"
        )
    return f"{supported}, which suits this torch. Check CUDA_VISIBLE_DEVICES and the rights on /dev/nvidia*"


def _has_card() -> bool:
    for device in _PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            is_nvidia = (device / "vendor").read_text().startswith(_NVIDIA_VENDOR)
            if is_nvidia and (device / "class").read_text().startswith(_DISPLAY_CLASS):
                return True
    return False
