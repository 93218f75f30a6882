"""Changes that leave a tokenizer's vocabulary and template as they were, yet change a cache's tokens."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpucache.recipes.processors import has_images, tokenizer_of
from gpucache.store.index import Index, scan
from gpucache.store.manifest import Manifest
from gpucache.store.records import record_strings
from gpucache.store.settings import Settings
from gpucache.store.shard_reader import ShardReader

_RECORDS_AT_ONCE = 1024


def special_tokens(processor: Any, *, templated: bool) -> Settings:
    """Those that the template writes by name, and those that the tokenizer puts around a text."""
    tokenizer = tokenizer_of(processor)
    found: Settings = {}
    if templated:
        template = str(getattr(processor, "chat_template", ""))
        for name in ("bos_token", "eos_token", "unk_token", "sep_token"):
            if name in template:
                found[name] = str(getattr(tokenizer, name, None))
    if hasattr(tokenizer, "special_tokens_map") and (has_images(processor) or not templated):
        found["the tokens around a text"] = list(map(int, tokenizer.encode("a")))
    return found


def drift(folder: Path, manifest: Manifest, processor: Any, *, templated: bool) -> list[str]:
    """In words, what has changed."""
    built, now = manifest.special_tokens, special_tokens(processor, templated=templated)
    changes = [
        f"{name} (was {built[name]}, now {value})"
        for name, value in now.items()
        if name in built and built[name] != value
    ]
    added = _added_since(manifest, tokenizer_of(processor))
    if added:
        template = str(getattr(processor, "chat_template", "")) if templated else ""
        in_template = (token for token in added if token in template)
        if token := next(itertools.chain(in_template, _tokens_in_text(folder, manifest, added)), None):
            changes.append(f"the token {token}, which was added since and which the text holds")
    return changes


def _added_since(manifest: Manifest, tokenizer: Any) -> list[str]:
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    return [token for token, token_id in added.items() if token_id >= manifest.tokenizer["size"]]


def _tokens_in_text(folder: Path, manifest: Manifest, tokens: list[str]) -> Iterator[str]:
    """Reads every record, but parses only those whose bytes could hold one."""
    spellings = [*tokens, *(json.dumps(token)[1:-1] for token in tokens)]  # a record's details are JSON
    in_bytes = re.compile(b"|".join(re.escape(each.encode()) for each in dict.fromkeys(spellings)))
    index, records = Index(folder, manifest.tables), ShardReader(folder, manifest.record_shards)
    for sample_ids in scan(len(index), _RECORDS_AT_ONCE):
        for record in records.read(index.samples.take(sample_ids)):
            if in_bytes.search(record.data):
                texts = record_strings(record)
                yield from (token for token in tokens if any(token in text for text in texts))
