"""Runs LLaMA-Factory's own workflows, with the dataset, the collator and the trainer replaced."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpucache.errors import OptionError
from gpucache.integrations._patching import replaced

# The names that are replaced are internal, so a version that the tests have not passed on is tried first.
KNOWN_VERSIONS = ("0.9.5", "0.9.6.dev0")
# Each option that cannot be honoured, and the one value of it that can.
_ONLY = {
    "streaming": False,
    "tokenized_path": None,
    "ignore_pad_token_for_loss": True,
    "use_mca": False,
    "use_megatron_bridge": False,
    "use_hyper_parallel": False,
    "use_kt": False,
}


def train(arguments: Sequence[str], *, cache_root: Path, max_rejected: float) -> None:
    version = _installed_version()
    with contextlib.ExitStack() as stack:
        try:
            _replace_hooks(stack, version, cache_root=cache_root, max_rejected=max_rejected)
        except (ImportError, AttributeError) as error:
            if version in KNOWN_VERSIONS:
                raise
            raise _does_not_work(version, f"it lacks a name that gpucache needs ({error})") from None
        _launch(stack, arguments)


def _installed_version() -> str:
    try:
        from llamafactory.extras.env import VERSION
    except ImportError:
        raise OptionError(
            f"LLaMA-Factory is not installed: pip install llamafactory=={KNOWN_VERSIONS[0]}"
        ) from None
    if _numbers_of(VERSION) < _numbers_of(KNOWN_VERSIONS[0]):
        raise _does_not_work(VERSION, "it is too old")
    return str(VERSION)


def _numbers_of(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _does_not_work(version: str, reason: str) -> OptionError:
    return OptionError(
        f"LLaMA-Factory {version} does not work with gpucache: {reason}. "
        f"Run `pip install llamafactory=={KNOWN_VERSIONS[0]}`, or use llamafactory-cli."
    )


def _replace_hooks(stack: contextlib.ExitStack, version: str, **cache_options: Any) -> None:
    from llamafactory import launcher
    from llamafactory.extras.misc import use_ray
    from llamafactory.train import tuner
    from llamafactory.train.dpo import workflow as preferring
    from llamafactory.train.pt import workflow as pretraining
    from llamafactory.train.sft import workflow as tuning

    from gpucache.integrations.llamafactory.datasets import get_dataset
    from gpucache.integrations.llamafactory.trainers import cached
    from gpucache.integrations.llamafactory.trial import try_on_a_few_rows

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

    its_get_dataset = tuning.get_dataset

    def datasets(*given: Any, **named: Any) -> Any:
        if version not in KNOWN_VERSIONS:
            if difference := try_on_a_few_rows(its_get_dataset, *given, **named):
                raise _does_not_work(version, difference)
            warnings.warn(
                f"gpucache has not been tested with LLaMA-Factory {version}. It goes on, because the "
                "first rows get the same tokens and labels from both.",
                stacklevel=1,
            )
        return get_dataset(*given, **{**named, **cache_options})

    def replace_the_trainer_of_pairs(**_: Any) -> None:
        """In place of its collator. Its module is imported only now, and cannot always be before."""
        from llamafactory.train.dpo import trainer as module

        trainer = cached("dpo", module.CustomDPOTrainer, loader_options)
        stack.enter_context(replaced(module, "CustomDPOTrainer", trainer))

    replacements = [
        (tuner, "get_train_args", checked_arguments),
        (tuning, "get_dataset", datasets),
        (tuning, "SFTDataCollatorWith4DAttentionMask", lambda **_: None),
        (tuning, "CustomSeq2SeqTrainer", cached("sft", tuning.CustomSeq2SeqTrainer, loader_options)),
        (pretraining, "get_dataset", datasets),
        (pretraining, "DataCollatorForLanguageModeling", lambda **_: None),
        (pretraining, "CustomTrainer", cached("pt", pretraining.CustomTrainer, loader_options)),
        (preferring, "get_dataset", datasets),
        (preferring, "PairwiseDataCollatorWithPadding", replace_the_trainer_of_pairs),
        # With several GPUs its launcher starts torchrun on its own file, which must be this command instead.
        (launcher, "__file__", "-m gpucache llamafactory train"),
    ]
    for module, name, replacement in replacements:
        stack.enter_context(replaced(module, name, replacement))


def _launch(stack: contextlib.ExitStack, arguments: Sequence[str]) -> None:
    from llamafactory import launcher
    from llamafactory.train import tuner

    if "LOCAL_RANK" in os.environ:  # torchrun has started this rank already
        stack.enter_context(replaced(sys, "argv", ["gpucache", *arguments]))
        tuner.run_exp()
    else:
        stack.enter_context(replaced(sys, "argv", ["gpucache", "train", *arguments]))
        launcher.launch()


def _refuse_unsupported(settings: dict[str, Any]) -> None:
    if settings["stage"] not in ("sft", "pt", "dpo"):
        raise OptionError(
            f"stage: {settings['stage']} cannot be honoured; only sft, pt and dpo can. Use llamafactory-cli."
        )
    for name, only in _ONLY.items():
        if settings.get(name, only) != only:
            raise OptionError(
                f"{name}: {settings[name]} cannot be honoured. Remove it, or use llamafactory-cli."
            )
