"""What users' programs and caches rely on. `interface.txt` may gain lines, and never lose or change one."""

import argparse
import inspect
from importlib import import_module
from pathlib import Path

import pytest

from gpucache import cli, recipes
from gpucache.store.settings import RELEASED_SETTINGS

INTEGRATIONS = ("accelerate", "sat", "transformers", "trl")
MODULES = ("gpucache", *(f"gpucache.integrations.{name}" for name in INTEGRATIONS))
PROTOCOLS = ("__init__", "__call__", "__len__", "__iter__", "__getitem__", "__enter__")


def parameters(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self":
            where = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f"{place}: "
            yield f"{name}({where}{each.replace(annotation=each.empty)})"


def members(name, cls):
    yield f"{name}({', '.join(base.__name__ for base in cls.__bases__)})"
    for member, value in vars(cls).items():
        # The mixin's methods are Trainer's, and follow its versions.
        if member in PROTOCOLS or not (member.startswith("_") or name.endswith("Mixin")):
            qualified = f"{name}.{member}"
            yield from parameters(qualified, value) if inspect.isfunction(value) else [qualified]


def python_names():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield from (members if inspect.isclass(value) else parameters)(f"{module.__name__}.{name}", value)


def flags():
    for module in cli.COMMANDS:
        module.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        for action in parser._actions:  # noqa: SLF001
            for choice in action.choices or [""]:
                flag = "/".join(action.option_strings) or action.dest
                yield f"gpucache {module.__name__.rpartition('.')[2]} {flag} {choice}".strip()


def stored_settings():
    for recipe, names in RELEASED_SETTINGS.items():
        yield from (f"recipe {recipe}: {name}" for name in names)


def recipe_protocol():
    yield from members("gpucache.recipes.Recipe", recipes.Recipe)
    for name in recipes.__all__:
        value = getattr(recipes, name)
        yield from parameters(f"gpucache.recipes.{name}", value)


def test_the_public_interface_is_the_pinned_one():
    pytest.importorskip("trl")
    pinned = Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert [*python_names(), *flags(), *stored_settings(), *recipe_protocol()] == pinned
