"""Innocent edits to the code leave old caches alone, and a newer writer's additions are read or refused."""

import dataclasses
import json
import shutil
from typing import NamedTuple

import pytest

from gpucache import CachedDataset, CacheError, ModelError, StaleCacheError
from gpucache._versions import OLDEST_TRANSFORMERS, transformers_version
from gpucache.recipes import compose, registry
from gpucache.recipes.encoders.bytes import BytesEncoder
from gpucache.recipes.tasks.supervised import Supervised
from gpucache.sources.example import Turn
from gpucache.store import settings
from gpucache.store.hashes import example_content
from gpucache.store.manifest import read_manifest
from tests.support import models
from tests.support.data import build, contents, rewrite_manifest
from tests.support.own_recipes import Plain

ROWS = [{"prompt": "p", "response": f"answer {number}"} for number in range(6)]
needs_templates = pytest.mark.skipif(
    transformers_version() < OLDEST_TRANSFORMERS["The recipe chat"], reason="needs chat templates"
)


def test_a_new_field_of_a_turn_changes_no_row_hash():
    class LaterTurn(NamedTuple):
        weight: int
        role: str
        parts: tuple

    released = b"\x92\x91\x92\xa4user\x92\xc0\xa1?\x91\xa5a.jpg"  # [[["user", [None, "?"]]], ["a.jpg"]]
    assert example_content([Turn("user", (None, "?"))], ["a.jpg"]) == released
    assert example_content([LaterTurn(1, "user", (None, "?"))], ["a.jpg"]) == released


@needs_templates
def test_a_new_setting_at_its_default_changes_nothing_and_another_value_is_named(tmp_path, monkeypatch):
    tokenizer = models.tokenizer()
    options = {"model": tokenizer, "recipe": "chat"}
    before = read_manifest(build(tmp_path, ROWS, out="whole", **options))
    cache = build(tmp_path, ROWS[:4], **options)

    later = dataclasses.make_dataclass("Later", [("side", str, "right")], bases=(Supervised,), frozen=True)
    monkeypatch.setattr(compose, "Supervised", later)
    monkeypatch.setitem(registry.KINDS, "chat", registry.KINDS["chat"]._replace(task=later))
    assert len(CachedDataset(cache, processor=tokenizer)) == 4
    assert read_manifest(build(tmp_path, ROWS, **options)).identity == before.identity
    assert read_manifest(build(tmp_path, ROWS, out="new", **options)).settings == before.settings

    monkeypatch.setattr(compose, "Supervised", lambda **given: later(**given, side="left"))
    with pytest.raises(StaleCacheError, match=r"side \(was 'right', now 'left'\)"):
        build(tmp_path, ROWS, **options)


def test_a_field_that_a_user_adds_to_their_recipe_may_change_its_tokens_and_so_is_refused(tmp_path):
    cache = build(tmp_path, ROWS[:4], recipe=Plain())
    later = dataclasses.make_dataclass("Later", [("system", str, "Be kind.")], bases=(Plain,), frozen=True)
    with pytest.raises(ModelError, match="Be kind"):
        CachedDataset(cache, recipe=later())
    with pytest.raises(StaleCacheError, match="system"):
        build(tmp_path, ROWS, recipe=later())


def test_a_users_cache_may_lack_a_field_that_the_base_class_has_gained(tmp_path):
    cache = build(tmp_path, ROWS, recipe=Plain())
    rewrite_manifest(cache, settings={"image_id": 300, "max_length": None})  # without pad_id
    assert len(CachedDataset(cache, recipe=Plain())) == 6


def test_a_new_policy_at_its_default_leaves_a_cache_up_to_date(tmp_path, monkeypatch, capsys):
    identity = read_manifest(build(tmp_path, ROWS)).identity
    monkeypatch.setitem(settings.POLICY_DEFAULTS, "colour_profile", "ignore")
    build(tmp_path, tmp_path / "train.jsonl", quiet=False)
    assert "up to date" in capsys.readouterr().out
    assert read_manifest(build(tmp_path, ROWS, out="new")).identity == identity


def test_a_new_version_of_the_encoder_never_mixes_with_the_old(tmp_path, monkeypatch):
    first = read_manifest(build(tmp_path, ROWS[:4], recipe="chat"))
    monkeypatch.setattr(BytesEncoder, "version", 2)
    assert len(contents(tmp_path / "cache")) == 4
    with pytest.raises(StaleCacheError, match=r"encoder's version \(was 1, now 2\)"):
        build(tmp_path, ROWS, recipe="chat")
    second = read_manifest(build(tmp_path, ROWS[:4], recipe="chat", overwrite=True))
    assert second.encoder_version == 2
    assert second.identity != first.identity


@needs_templates
def test_keys_settings_and_tables_that_a_reader_does_not_know_are_left_alone(tmp_path):
    tokenizer = models.tokenizer()
    cache = build(tmp_path, ROWS, model=tokenizer, recipe="chat")
    expected, fields = contents(cache), json.loads((cache / "manifest.json").read_text())
    name, *rest = fields["tables"]["spans"]
    later_table = shutil.copy(cache / name, cache / "scores-0123456789abcdef.index")
    rewrite_manifest(
        cache,
        comment="from a later release",
        settings={**fields["settings"], "side": "right"},
        tables={**fields["tables"], "scores": [later_table.name, *rest]},
    )
    assert contents(cache, processor=tokenizer) == expected
    assert later_table.name in [file.name for file in read_manifest(cache).files()]


def test_a_feature_that_a_reader_lacks_is_refused_by_name(tmp_path):
    cache = build(tmp_path, ROWS)
    rewrite_manifest(cache, requires=["clips"])
    with pytest.raises(CacheError, match=r"needs clips.*Upgrade"):
        CachedDataset(cache)
