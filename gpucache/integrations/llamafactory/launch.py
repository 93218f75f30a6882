"""Runs LLaMA-Factory's own workflows, with the dataset, the collator and the trainer replaced."""

import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpucache.errors import OptionError
from gpucache.integrations._patching import replaced

# The names that are replaced are internal, so only versions that the tests have passed on are accepted.
KNOWN_VERSIONS = ("0.9.5", "0.9.6.dev0")
# Each option that cannot be honoured, and the one value of it that can.
_ONLY = {
    "streaming": False,
    "tokenized_path": None,
    "mix_strategy": "concat",
    "ignore_pad_token_for_loss": True,
    "predict_with_generate": False,
    "do_predict": False,
    "use_mca": False,
    "use_megatron_bridge": False,
    "use_hyper_parallel": False,
    "use_kt": False,
}


def train(arguments: Sequence[str], *, cache_root: Path, max_rejected: float) -> None:
    try:
        from llamafactory.extras.env import VERSION
    except ImportError:
        raise OptionError(
            f"LLaMA-Factory is not installed: pip install llamafactory=={KNOWN_VERSIONS[0]}"
        ) from None
    if VERSION not in KNOWN_VERSIONS:
        raise OptionError(
            f"LLaMA-Factory {VERSION} is not known to work: pip install llamafactory=={KNOWN_VERSIONS[0]}"
        )
    from llamafactory import launcher
    from llamafactory.extras.misc import use_ray
    from llamafactory.train import tuner
    from llamafactory.train.pt import workflow as pretraining
    from llamafactory.train.sft import workflow as tuning

    from gpucache.integrations.llamafactory.datasets import get_dataset

    if use_ray():
        raise OptionError("USE_RAY cannot be honoured: Ray's workers would not read the cache. Use torchrun.")
    parse = tuner.get_train_args
    loader_options: dict[str, Any] = {}  # filled in once the arguments have been parsed

    def checked_arguments(*given: Any) -> Any:
        parsed = parse(*given)
        settings = {name: value for group in parsed for name, value in vars(group).items()}
        _refuse_unsupported(settings)
        loader_options["pack"] = settings["stage"] == "sft" and bool(settings["packing"])
        return parsed

    datasets = functools.partial(get_dataset, cache_root=cache_root, max_rejected=max_rejected)
    replacements = [
        (tuner, "get_train_args", checked_arguments),
        (tuning, "get_dataset", datasets),
        (tuning, "SFTDataCollatorWith4DAttentionMask", lambda **_: None),
        (tuning, "CustomSeq2SeqTrainer", _cached(tuning.CustomSeq2SeqTrainer, loader_options)),
        (pretraining, "get_dataset", datasets),
        (pretraining, "DataCollatorForLanguageModeling", lambda **_: None),
        (pretraining, "CustomTrainer", _cached(pretraining.CustomTrainer, loader_options)),
        # With several GPUs its launcher starts torchrun on its own file, which must be this command instead.
        (launcher, "__file__", "-m gpucache llamafactory train"),
    ]
    with contextlib.ExitStack() as stack:
        for module, name, replacement in replacements:
            stack.enter_context(replaced(module, name, replacement))
        if "LOCAL_RANK" in os.environ:  # torchrun has started this rank already
            stack.enter_context(replaced(sys, "argv", ["gpucache", *arguments]))
            tuner.run_exp()
        else:
            stack.enter_context(replaced(sys, "argv", ["gpucache", "train", *arguments]))
            launcher.launch()


def _refuse_unsupported(settings: dict[str, Any]) -> None:
    if settings["stage"] not in ("sft", "pt"):
        raise OptionError(
            f"stage: {settings['stage']} cannot be honoured; only sft and pt can. Use llamafactory-cli."
        )
    for name, only in _ONLY.items():
        if settings.get(name, only) != only:
            raise OptionError(
                f"{name}: {settings[name]} cannot be honoured. Remove it, or use llamafactory-cli."
            )


def _cached(trainer: type, loader_options: dict[str, Any]) -> Any:
    from gpucache.integrations.transformers import CachedTrainerMixin

    return functools.partial(
        type(trainer.__name__, (CachedTrainerMixin, trainer), {}), loader_options=loader_options
    )
