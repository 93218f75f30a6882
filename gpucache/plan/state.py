"""A position as small, versioned, JSON-able data, and the checks that it fits the run that loads it."""

from collections.abc import Mapping
from typing import Any

from gpucache.errors import OptionError
from gpucache.plan.steps import Position

STATE_VERSION = 1


def save_state(position: Position, cache: str, options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "version": STATE_VERSION,
        "cache": cache,
        "options": dict(options),
        "epoch": position.epoch,
        "window": position.window,
        "offset": position.offset,
        "group_size": position.group_size,
    }


def load_state(state: Mapping[str, Any], cache: str, options: Mapping[str, Any]) -> Position:
    try:
        if state["version"] != STATE_VERSION:
            raise OptionError(
                f"The loader state has version {state['version']}. Upgrade gpucache to resume it."
            )
        position = Position(
            epoch=int(state["epoch"]),
            window=int(state["window"]),
            offset=int(state["offset"]),
            group_size=int(state["group_size"]),
        )
        saved_cache, saved = state["cache"], dict(state["options"])
        if min(position) < 0 or position.group_size == 0:
            raise ValueError(position)
    except OptionError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise OptionError(f"This is not what GpuCachedLoader.state_dict() returned ({error!r}).") from None
    if saved_cache != cache:
        raise OptionError(
            "The loader state is from another cache. Resume with that cache, or start a new epoch."
        )
    changed = [
        f"{name} (was {saved.get(name)!r}, now {options.get(name)!r})"
        for name in {**options, **saved}
        if saved.get(name) != options.get(name)
    ]
    if changed:
        raise OptionError(
            f"The loader state cannot be resumed, because the order depends on {', '.join(changed)}. "
            "Only the batch size and the world size may change."
        )
    return position
