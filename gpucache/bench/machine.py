"""Names the hardware, and watches a process tree's anonymous memory."""

import contextlib
import platform
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil

from gpucache._host import usable_cpus


def hardware() -> str:
    import torch

    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{name}, {usable_cpus()} cores, {gpu}"


def anonymous_bytes(process: psutil.Process) -> int:
    """Summed over the process and its children. Mapped files are left out: the kernel can reclaim them."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                memory = member.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
    return total


def run_watched(command: Sequence[str]) -> tuple["subprocess.CompletedProcess[str]", int]:
    """Run a command, and return it with the peak of its anonymous memory."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        process, peak = psutil.Process(child.pid), 0
        while True:
            peak = max(peak, anonymous_bytes(process))
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, errors = child.communicate(timeout=0.2)
                return subprocess.CompletedProcess(command, child.returncode, output, errors), peak
