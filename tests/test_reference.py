"""docs/reference.md against the code."""

import inspect
import re
from importlib import import_module

import pytest

import gpucache
from gpucache import cli
from tests.support.data import ROOT
from tests.test_interface import MODULES

PAGE = " ".join((ROOT / "docs/reference.md").read_text(encoding="utf-8").split())


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


@pytest.mark.parametrize(
    "name", ["build_cache", "CachedDataset", "Mixture", "GpuCachedLoader", "Collator", "Decoder"]
)
def test_a_signature_is_the_codes(name):
    assert signature(name, getattr(gpucache, name)) in PAGE


def test_every_public_name_and_command_is_there():
    pytest.importorskip("trl")
    for module in (*MODULES, "gpucache.recipes"):
        assert [name for name in import_module(module).__all__ if not re.search(rf"\b{name}[`(]", PAGE)] == []
    assert all(f"`gpucache {command.__name__.rpartition('.')[2]}`" in PAGE for command in cli.COMMANDS)


def test_the_members_are_those_that_the_objects_have(chat_cache):
    loader = gpucache.GpuCachedLoader(chat_cache, batch_size=1, device="cpu")
    members = set()
    for each in (loader.dataset, loader, gpucache.Batch()):
        for name in set(dir(each)) - set(dir(dict)) - {"source"} | ({"copy"} & set(dir(each))):
            if not name.startswith("_"):
                value = getattr(each, name)
                members.add(signature(name, value) if inspect.ismethod(value) else name)
    tables = re.findall(
        r"\| Member \| Gives \|\n\|[-|]+\n((?:\|.*\n)+)", (ROOT / "docs/reference.md").read_text("utf-8")
    )
    first_cells = [line.split("|")[1] for table in tables for line in table.splitlines()]
    assert set(re.findall("`([^`]+)`", "".join(first_cells))) == members
