"""The GPU rows: our DALI backend against bare DALI, the CPU backend and the DataLoader, then a sweep."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial

import torch

from benchmarks import contenders
from benchmarks.contenders import BATCH, Contender, Epoch, images_per_second, pixel_error
from benchmarks.data import PhotoSet, photo_set
from benchmarks.harness import CORES, interleave, isolated, parse_arguments, print_rates
from gpucache import GpuCachedLoader
from gpucache.decode.backends.dali import DaliBackend
from gpucache.decode.backends.dali_graph import Tuning, has_hardware_decoder
from gpucache.decode.backends.table import BACKENDS


def tuned(files: PhotoSet, shuffle: bool, tuning: Tuning, threads: int) -> Epoch:
    """Each trial has a process of its own, so it may change the table."""
    BACKENDS["dali"] = dataclasses.replace(BACKENDS["dali"], open=partial(DaliBackend, tuning=tuning))
    loader = GpuCachedLoader(
        files.cache(), batch_size=BATCH, shuffle=shuffle, backend="dali", num_threads=threads
    )
    return lambda: (batch["image"] for batch in loader)


def gpu_memory(contender: Contender, files: PhotoSet) -> str:
    """Asked of the driver, because torch does not see DALI's pools."""
    free = torch.cuda.mem_get_info()[0]
    least = min(torch.cuda.mem_get_info()[0] for _ in contender(files, True)())
    return f"{(free - least) / 1e6:,.0f} MB"


def sweep(files: PhotoSet) -> dict[str, Callable[[], float]]:
    loads = (0.65, 0.75, 0.9, 1.0) if has_hardware_decoder(torch.cuda.get_device_capability()) else (0.0,)
    trials: dict[str, Callable[[], float]] = {}
    for load, threshold, threads in itertools.product(loads, (0, 100_000, 10**6), sorted({2, min(CORES, 8)})):
        tuning = Tuning(hw_decoder_load=load, hybrid_huffman_threshold=threshold)
        contender = partial(tuned, tuning=tuning, threads=threads)
        trials[f"{load}, {threshold:,}, {threads}"] = partial(images_per_second, contender, files)
    return trials


def main() -> None:
    options = parse_arguments(__doc__)
    device, files = "cuda" if torch.cuda.is_available() else "cpu", photo_set(options)
    field: dict[str, Contender] = {
        "lazy DataLoader": partial(contenders.lazy, device=device),
        "bare DALI": partial(contenders.bare_dali, device=device),
        "gpucache, cpu": partial(contenders.ours, device=device, backend="cpu"),
        "gpucache, dali": partial(contenders.ours, device=device, backend="dali"),
    }
    errors = {name: isolated(partial(pixel_error, each, files.first(128))) for name, each in field.items()}
    runs = interleave(
        {name: partial(images_per_second, each, files) for name, each in field.items()}, options.rounds
    )
    if device == "cpu":
        print_rates("No GPU, so on CPU operators", runs, pixel_error=errors)
        return
    memory = {name: isolated(partial(gpu_memory, each, files)) for name, each in field.items()}
    print_rates(torch.cuda.get_device_name(), runs, pixel_error=errors, GPU_memory=memory)
    print_rates(
        "hw_decoder_load, hybrid_huffman_threshold, threads", interleave(sweep(files), options.rounds)
    )


if __name__ == "__main__":
    main()
