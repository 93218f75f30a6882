"""Loads the processor or tokenizer that `model` names, and applies overrides to a copy of it."""

import copy
import os
import re
from collections.abc import Mapping
from typing import Any

from gpucache._versions import transformers_release, transformers_version
from gpucache.errors import ModelError, OptionError
from gpucache.recipes.byte_tokenizer import BYTES_MODEL, ByteTokenizer

# Later versions ask a tokenizer for its vocabulary before ChatGLM-6B's has loaded it.
_NEWEST_FOR_CHATGLM = (4, 33)
_NO_LIMIT = 10**9  # a tokenizer with none has a huge one


def has_images(processor: Any) -> bool:
    """Whether it is a vision-language model's processor, and not a tokenizer."""
    return hasattr(processor, "image_processor")


def tokenizer_of(processor: Any) -> Any:
    return processor.tokenizer if has_images(processor) else processor


def media_tokens(processor: Any) -> list[str]:
    """Those that a template may write as placeholders."""
    names = ("image_token", "boi_token", "video_token", "audio_token")
    return [str(token) for name in names if (token := getattr(processor, name, None))]


def class_names(processor: Any) -> set[str]:
    return {cls.__name__ for cls in type(processor).__mro__}


def pad_id_of(tokenizer: Any) -> int:
    """Padding is masked by position, so the end token serves where there is no pad token."""
    for name in ("pad_token_id", "eos_token_id"):
        token_id = getattr(tokenizer, name, None)
        if token_id is not None:
            return int(token_id)
    return 0


def size_entry(size: Any, name: str) -> Any:
    """An entry of an image processor's `size`, which is a dict in some versions and an object in others."""
    return size.get(name) if isinstance(size, Mapping) else getattr(size, name, None)


def is_name(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def load_processor(model: Any, *, trust_remote_code: bool = False) -> Any:
    if not is_name(model):
        if not hasattr(model, "encode") and not has_images(model):
            raise OptionError(
                f"model must be a name, a folder, a processor or a tokenizer, not {type(model).__name__}"
            )
        return model
    if model == BYTES_MODEL:
        return ByteTokenizer()
    from transformers import AutoProcessor, AutoTokenizer

    name = os.path.expanduser(model)
    try:
        if not _holds_only_a_tokenizer(name):  # which older versions' AutoProcessor refuses
            processor = AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code)
            if has_images(processor) or hasattr(processor, "encode"):
                return processor
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers and the hub raise many kinds
        remedy = _remedy(name, error)
        raise ModelError(
            f"The model {name} cannot be loaded. {remedy}.\n{type(error).__name__}: {error}"
        ) from error


def _remedy(name: str, error: Exception) -> str:
    remedies = []
    if re.search("trust_remote_code|Tokenizer class .* does not exist", str(error)):
        remedies.append("Pass --trust-remote-code if you trust it")
    if transformers_version() > _NEWEST_FOR_CHATGLM and _tokenizer_class(name) == "ChatGLMTokenizer":
        remedies.append(
            f"ChatGLM-6B's tokenizer needs transformers 4.33 or older, and this is {transformers_release()}: "
            "run `pip install transformers==4.33.3`, or use the image of `make docker-run STACK=visualglm`"
        )
    return ". ".join(remedies) or "Check the name or the folder"


def _tokenizer_class(name: str) -> str | None:
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    try:
        # A failed load has already fetched this file, if it can be had.
        tokenizer_class: str | None = get_tokenizer_config(name, local_files_only=True).get("tokenizer_class")
    except (OSError, ValueError):
        return None
    return tokenizer_class


def _holds_only_a_tokenizer(name: str) -> bool:
    if not os.path.isdir(name):
        return False
    return [file for file in os.listdir(name) if file.endswith("config.json")] == ["tokenizer_config.json"]


def model_config(model: Any) -> Mapping[str, Any]:
    """The model's `config.json`, where it has a name and has one."""
    if not is_name(model) or model == BYTES_MODEL:
        return {}
    from transformers import PretrainedConfig

    try:
        config: Mapping[str, Any] = PretrainedConfig.get_config_dict(os.path.expanduser(model))[0]
    except OSError:
        return {}
    return config


def config_beside(processor: Any) -> Mapping[str, Any]:
    """The `config.json` of the checkpoint that a processor or tokenizer was loaded from, if it is at hand."""
    name = getattr(tokenizer_of(processor), "name_or_path", None)
    if not name or not isinstance(name, str):
        return {}
    from transformers import PretrainedConfig

    try:
        config: Mapping[str, Any] = PretrainedConfig.get_config_dict(name, local_files_only=True)[0]
    except (OSError, ValueError):
        return {}
    return config


def context_length(processor: Any, config: Mapping[str, Any]) -> int | None:
    """How many tokens the model takes, by its configuration or else its tokenizer."""
    of_text = config.get("text_config") or config
    of_tokenizer = getattr(tokenizer_of(processor), "model_max_length", None)
    length = of_text.get("max_position_embeddings") or of_tokenizer
    return length if isinstance(length, int) and length < _NO_LIMIT else None


def with_overrides(processor: Any, overrides: Mapping[str, Any]) -> Any:
    if not overrides:
        return processor
    processor = copy.copy(processor)
    if has_images(processor):
        processor.image_processor = copy.deepcopy(processor.image_processor)
    images = getattr(processor, "image_processor", None)
    for name, value in overrides.items():
        if name in ("min_pixels", "max_pixels") and hasattr(images, "merge_size"):
            _set(images, "size", _with_pixel_limit(images, name, value))
            if hasattr(images, name):  # older versions keep the limits twice
                setattr(images, name, value)
        elif hasattr(images, name):
            _set(images, name, value)
        elif hasattr(processor, name):
            _set(processor, name, value)
        else:
            raise OptionError(f"{name} does not apply: {type(processor).__name__} has no such setting.")
    return processor


def require_effective(processor: Any, overrides: Mapping[str, Any]) -> None:
    """Some processors hand their image processor arguments that overrule its settings."""
    for name, always in getattr(processor, "images_kwargs", {}).items():
        if overrides.get(name, always) != always and hasattr(processor.image_processor, name):
            remedy = "For one tile, give max_patches=1" if name == "crop_to_patches" else "Leave it out"
            raise OptionError(
                f"{name} would have no effect: {type(processor).__name__} always passes {always!r}. {remedy}."
            )


def _with_pixel_limit(images: Any, name: str, value: int) -> dict[str, int]:
    size = {key: size_entry(images.size, key) for key in ("shortest_edge", "longest_edge")}
    return {**size, "shortest_edge" if name == "min_pixels" else "longest_edge": value}


def _set(owner: Any, name: str, value: Any) -> None:
    old = getattr(owner, name)
    if isinstance(value, Mapping) and old is not None:
        value = type(old)(**value)
    setattr(owner, name, value)
