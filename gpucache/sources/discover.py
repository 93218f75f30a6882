"""From what the user names (files, globs, folders, URLs, Python rows) to sources."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gpucache.errors import DataError, OptionError
from gpucache.sources import remarks
from gpucache.sources.arrow_rows import FILE_MAGIC, STREAM_MAGIC, ArrowSource
from gpucache.sources.csv_rows import CsvSource
from gpucache.sources.file_source import FileSource
from gpucache.sources.folder_rows import CaptionFolderSource, captioned_images, walk
from gpucache.sources.json_rows import JsonSource
from gpucache.sources.keys import looks_like_row
from gpucache.sources.parquet_rows import ParquetSource
from gpucache.sources.python_rows import PythonSource
from gpucache.sources.source import ReadOptions, Source
from gpucache.sources.storage import Storage, is_url
from gpucache.sources.tar_rows import TarSource
from gpucache.sources.text_rows import TextSource

Location = str | os.PathLike[str]
Data = Location | Iterable[Location] | Iterable[Mapping[str, Any]]

_DATA_FILE = re.compile(
    r".*\.(json|jsonl|ndjson|csv|tsv|parquet|arrow|tar|tgz|txt)(\.(gz|bz2|xz))?", re.IGNORECASE
)
_NOT_DATA = re.compile(
    r"(dataset_infos?\.json|.*_stats\.json|(readme|license)\.txt|dataset_dict\.json|cache-\w+\.arrow)",
    re.IGNORECASE,
)
_TAR_MAGIC_PLACE = 257
_FOREIGN = {
    b"PK\x03\x04": "a zip or Excel file. Unpack it or save it as CSV, or give a zip of images as --media-dir",
    b"\xd0\xcf\x11\xe0": "an Excel file. Save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xff\xd8\xff": "an image. Give its folder, or a file that lists images",
    b"\x89PNG": "an image. Give its folder, or a file that lists images",
}


def open_sources(data: Data, options: ReadOptions, fingerprint: str | None = None) -> list[Source]:
    if isinstance(data, str | os.PathLike):
        data = [data]
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise OptionError(f"data must be paths or an iterable of dicts, not a {type(data).__name__}")
    if hasattr(data, "iterrows"):  # iterating it would give the names of its columns
        raise OptionError("data must be rows: give a DataFrame as frame.to_dict('records')")
    first, items = _peek(data)
    if not isinstance(first, str | os.PathLike):
        return [PythonSource(items, options, fingerprint)]
    if fingerprint is not None:
        raise OptionError("fingerprint applies to rows from Python; files are recognised by their content")
    try:
        names = map(os.fspath, sorted(items) if isinstance(items, set) else items)
        sources = [source for name in names for source in _expand(os.path.expanduser(name), options)]
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}. Check the path.") from None
    files = [source.name for source in sources]
    sources[-1].remarks += remarks.of_splits(files) + remarks.of_repeats(files)
    return sources


def _peek(items: Iterable[Any]) -> tuple[Any, Iterable[Any]]:
    """The first item, if it could be a path, and all of the items."""
    if isinstance(items, list | tuple | set):
        return next(iter(items), None), items
    if iter(items) is items:  # a generator can be read only once
        taken = list(itertools.islice(items, 1))
        return (taken[0] if taken else None), itertools.chain(taken, items)
    return None, items


def _expand(name: str, options: ReadOptions) -> Iterator[Source]:
    storage = Storage(options.storage_options)
    try:
        kind = storage.stat(name).kind
    except FileNotFoundError:
        if not re.search(r"[*?[]", name):
            raise
        matches = [match for match in storage.glob(name) if match != name]
        if not matches:
            raise
        for match in matches:
            yield from _expand(match, options)
        return
    if kind == "other":
        raise DataError(f"{name} is not a regular file. Save the rows in one.")
    if kind == "directory":
        yield from _folder_sources(name, options)
    else:
        yield _file_source(name, options)


def _folder_sources(folder: str, options: ReadOptions) -> list[Source]:
    if is_url(folder):
        paths = Storage(options.storage_options).glob(folder.rstrip("/") + "/**")
    else:
        paths = [
            os.path.join(parent, name)
            for parent, names in walk(folder)
            for name in names
            if is_data_file(name)
        ]
    paths = _without_bookkeeping([path for path in paths if is_data_file(os.path.basename(path))])
    metadata = [path for path in paths if os.path.basename(path).lower().startswith("metadata.")]
    if not metadata and not is_url(folder) and any(caption for _, caption in captioned_images(folder)):
        return [_caption_source(folder, paths, options)]
    if not paths:
        raise DataError(f"{folder} holds no data files, metadata.jsonl or .txt captions. Check the path.")
    # img2dataset writes each shard's metadata once more, as Parquet without the images.
    twins = {path.removesuffix(".tar") + ".parquet" for path in paths if path.endswith(".tar")}
    read = [path for path in metadata or paths if path not in twins]
    sources = [_file_source(path, options) for path in read]
    skipped = sorted(set(paths) - set(read))
    sources[0].remarks += remarks.of_folder(folder, remarks.some_of(read, folder), skipped)
    return sources


def _without_bookkeeping(paths: list[str]) -> list[str]:
    """`save_to_disk` writes a `state.json` beside its Arrow files."""
    folders = {os.path.dirname(path) for path in paths if path.endswith(".arrow")}
    states = {os.path.join(folder, "state.json") for folder in folders}
    return [path for path in paths if path not in states]


def _caption_source(folder: str, data_files: list[str], options: ReadOptions) -> Source:
    source = CaptionFolderSource(folder, options)
    captions = {caption: None for _, caption in captioned_images(folder) if caption}
    read = f"images, with the captions in {remarks.some_of(captions, folder)}"
    source.remarks += remarks.of_folder(folder, read, [path for path in data_files if path not in captions])
    source.remarks += remarks.of_splits(sorted({os.path.dirname(caption) + "/" for caption in captions}))
    return source


def is_data_file(name: str) -> bool:
    return bool(_DATA_FILE.fullmatch(name)) and not _NOT_DATA.fullmatch(name)


def _file_source(name: str, options: ReadOptions) -> Source:
    file = FileSource(name, options)
    head = file.head()
    if head.startswith(b"PAR1"):
        return ParquetSource(name, options)
    if head.startswith((FILE_MAGIC, STREAM_MAGIC)):
        return ArrowSource(name, options)
    if head.startswith(b"ustar", _TAR_MAGIC_PLACE):
        return TarSource(name, options)
    for magic, advice in _FOREIGN.items():
        if head.startswith(magic):
            raise DataError(f"{name} is {advice}.")
    with file.text() as text:
        start = text.read(1 << 16).lstrip()
    match = _DATA_FILE.fullmatch(name)
    suffix = match[1].lower() if match else None
    if re.match(r'\{\s*"|\[[\s\[]*\{', start) or suffix in ("json", "jsonl", "ndjson"):
        return JsonSource(name, options)
    # Excel saves "Unicode text" as a tab-separated .txt file.
    header = start.partition("\n")[0].split("\t")
    if suffix == "txt" and (len(header) == 1 or not looks_like_row(dict.fromkeys(header), options)):
        return TextSource(name, options)
    return CsvSource(name, options)
