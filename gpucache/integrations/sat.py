"""SwissArmyTransformer, VisualGLM's trainer, which insists on a DataLoader of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpucache.errors import OptionError
from gpucache.loading.batch import Batch
from gpucache.loading.collator import Collator
from gpucache.loading.dataset import CachedDataset
from gpucache.loading.decoder import Decoder
from gpucache.loading.items import Item
from gpucache.recipes.visions.visualglm import IMAGE_LENGTH

__all__ = ["CachedData"]


class CachedData:
    """Give `create_dataset_function` and `collate_fn` to `training_main`, and call `decode` in `get_batch`.

    `--train-data` and `--valid-data` then name caches. The keyword arguments are `Decoder`'s.
    """

    def __init__(self, **decoder_options: Any) -> None:
        self._decoder_options = decoder_options
        self._datasets: list[CachedDataset] = []
        self._decoder: Decoder | None = None

    def create_dataset_function(self, path: str, args: Any) -> CachedDataset:
        for name, supported in (("image_length", IMAGE_LENGTH), ("ignore_pad_token_for_loss", True)):
            if getattr(args, name, supported) != supported:
                raise OptionError(
                    f"--{name} {getattr(args, name)} cannot be honoured; it must be {supported}."
                )
        limits = {name: getattr(args, name, None) for name in ("max_source_length", "max_target_length")}
        dataset = CachedDataset(path, **limits)  # type: ignore[arg-type]
        if self._datasets:
            about, first = dataset.source.about, self._datasets[0].source.about
            if about.recipe != first.recipe or about.tokenizer != first.tokenizer:
                raise OptionError(f"{path} and {first.name} were built for different models. Rebuild one.")
        self._datasets.append(dataset)
        return dataset

    def collate_fn(self, items: Sequence[Item]) -> dict[str, Any]:
        """Runs in a worker, where there is no CUDA, so images stay encoded."""
        return Collator(self._datasets[0])(items)

    def decode(self, collated: Mapping[str, Any]) -> Batch:
        # Made on first use, after SAT has chosen this rank's GPU.
        self._decoder = self._decoder or Decoder(self._datasets[0], **self._decoder_options)
        return self._decoder(collated)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_decoder": None}
