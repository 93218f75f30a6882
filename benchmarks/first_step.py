"""LLaMA-Factory's time to its first training step, with and without the cache. Run it in its environment."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.data import photo_set
from benchmarks.harness import parse_arguments, print_table
from tests.support import models
from tests.support.factory import write_run

# Ends the process when the first batch reaches the model.
STOP = "import os, sys, transformers; transformers.Trainer.training_step = lambda *_: os._exit(42)\n"
STOCK = STOP + "from llamafactory.cli import main; sys.argv[0] = 'llamafactory-cli'; main()"
CACHED = STOP + "from gpucache.cli import main; main(['llamafactory', *sys.argv[1:]])"


def seconds_to_first_step(program: str, config: Path, *overrides: str) -> float:
    environment = {**os.environ, "GPUCACHE_ROOT": str(config.parent / "caches"), "OMP_NUM_THREADS": "1"}
    began = time.perf_counter()
    command = [sys.executable, "-c", program, "train", str(config), *overrides]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode != 42:
        raise SystemExit(done.stderr[-3000:])
    return time.perf_counter() - began


def main() -> None:
    options = parse_arguments(__doc__)
    files, folder = photo_set(options), options.scratch / "llamafactory"
    rows = [
        {
            "messages": [
                {"role": "user", "content": "<image>" + row["prompt"]},
                {"role": "assistant", "content": row["label"]},
            ],
            "images": [str(files.folder / row["img"])],
        }
        for row in files.rows()
    ]
    runs = {
        "llamafactory-cli, first run": (STOCK,),
        "llamafactory-cli, second run, overwrite_cache: true": (STOCK,),
        "llamafactory-cli, second run, overwrite_cache: false": (STOCK, "overwrite_cache=false"),
        "gpucache, first run": (CACHED,),
        "gpucache, second run": (CACHED,),
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(options.rounds):
        shutil.rmtree(folder, ignore_errors=True)
        config = write_run(folder, "qwen2", "chat", rows, preprocessing_num_workers=2)
        real_size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 16384}
        models.processor("qwen2", size=real_size).save_pretrained(folder / "model")
        for name, (program, *overrides) in runs.items():
            times[name].append(seconds_to_first_step(program, config, *overrides))
    medians = [[name, f"{statistics.median(own):.1f} s"] for name, own in times.items()]
    print_table([f"{files.count:,} image samples", "to the first step"], medians)


if __name__ == "__main__":
    main()
