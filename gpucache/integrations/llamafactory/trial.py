"""Before a release that has not been tested is trusted, a few rows go through its own pipeline and ours."""

import copy
import itertools
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from llamafactory.data.parser import get_dataset_list

from gpucache.errors import DataError
from gpucache.integrations.llamafactory.datasets import get_dataset, require_supported
from gpucache.integrations.llamafactory.examples import read_options
from gpucache.sources.discover import open_sources
from gpucache.sources.values import as_plain

_ROW_COUNTS = 8, 512  # the second, if none of the first few is usable


def try_on_a_few_rows(
    its_get_dataset: Callable[..., Any],
    template: Any,
    model_args: Any,
    data_args: Any,
    *rest: Any,
    **options: Any,
) -> str | None:
    """How the two differ, if they do. The other arguments are those of `get_dataset`."""

    def agree(name: str, rows: int) -> bool | None:
        """None if no row is usable."""
        with tempfile.TemporaryDirectory() as folder:
            arguments = (
                template,
                model_args,
                _for_first_rows(name, rows, data_args, options["stage"], Path(folder)),
                *rest,
            )
            try:
                ours = get_dataset(*arguments, **options, cache_root=Path(folder), max_rejected=1, quiet=True)
            except DataError:
                return None
            theirs = [_tokens(sample) for sample in its_get_dataset(*arguments, **options)["train_dataset"]]
            return all(_tokens(sample) in theirs for sample in ours["train_dataset"])

    for name in data_args.dataset or data_args.eval_dataset:
        try:
            verdicts = (agree(name, rows) for rows in _ROW_COUNTS)
            verdict = next((each for each in verdicts if each is not None), None)
        except (AttributeError, TypeError, KeyError) as error:
            return f"its pipeline is not as gpucache expects ({error!r})"
        if verdict is None:
            return f"with it, none of the first {_ROW_COUNTS[-1]} rows of {name} can be read"
        if not verdict:
            return f"its own pipeline gives other tokens or labels for the first rows of {name}"
    return None


def _for_first_rows(name: str, count: int, data_args: Any, stage: str, folder: Path) -> Any:
    """In a file of their own, because its pipeline would parse the whole dataset for them."""
    (listing,) = get_dataset_list([name], data_args.dataset_dir)
    require_supported(name, listing, stage)
    source, *_ = open_sources(Path(data_args.dataset_dir, listing.dataset_name), read_options(listing))
    rows = list(itertools.islice((row for row in source.rows() if isinstance(row, Mapping)), count))
    if source.name.endswith((".parquet", ".arrow")):  # which may hold images
        import pyarrow as pa
        import pyarrow.parquet as pq

        file_name = "rows.parquet"
        pq.write_table(pa.Table.from_pylist(rows), folder / file_name)
    else:
        file_name = "rows.json"
        (folder / file_name).write_text(json.dumps(as_plain(rows)))
    entry = json.loads(Path(data_args.dataset_dir, "dataset_info.json").read_text(encoding="utf-8"))[name]
    entry.pop("num_samples", None)
    (folder / "dataset_info.json").write_text(json.dumps({name: {**entry, "file_name": file_name}}))

    few = copy.copy(data_args)
    few.dataset, few.dataset_dir = [name], str(folder)
    few.eval_dataset, few.val_size = None, 0
    few.packing = few.neat_packing = False
    few.preprocessing_num_workers = None
    return few


def _tokens(sample: Mapping[str, Any]) -> tuple[list[int], ...]:
    """Its pipeline leaves the labels of pretraining to the collator."""
    if "input_ids" not in sample:
        return tuple(
            list(sample[f"{side}_{key}"])
            for side in ("chosen", "rejected")
            for key in ("input_ids", "labels")
        )
    return list(sample["input_ids"]), list(sample.get("labels", sample["input_ids"]))
