"""Build a cache in one pass, or resume it, extend it or find it up to date."""

import argparse
import json
import re
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Options that are not given are left out, so that their defaults are `build_cache`'s alone.
    parser.argument_default = argparse.SUPPRESS
    add = parser.add_argument
    add(
        "data",
        nargs="+",
        metavar="DATA",
        help="JSON, JSON Lines, CSV, Parquet, Arrow, tar or text files; globs; folders; URLs; another cache",
    )
    add("--out", required=True, metavar="DIR", help="the cache's folder")
    add(
        "--model",
        required=True,
        metavar="NAME_OR_DIR",
        help="a hub name, a folder, or 'bytes', which needs no download",
    )
    add("--recipe", choices=["visualglm", "chat", "seq2seq", "text"], help="default: follows from the model")
    add(
        "--overwrite",
        action="store_true",
        help="replace the cache in --out; it stays whole until the new one is",
    )
    add("--workers", type=int, metavar="N", help="processes; default: one for each core")
    add(
        "--max-rejected",
        type=float,
        metavar="FRACTION",
        help="fail if more of the rows are rejected; default: 0.05",
    )
    add("--ray-address", metavar="local|auto|ADDRESS", help="build on a Ray cluster with shared storage")
    add("--quiet", action="store_true", help="no progress bar and no summary")

    add = parser.add_argument_group("reading the data").add_argument
    add("--media-dir", metavar="DIR", help="the folder or zip file where images are looked for first")
    add(
        "--columns",
        action=_Pairs,
        metavar="FIELD=COLUMN,...",
        help="other column names, as in image=photo,prompt=q",
    )
    add(
        "--prompt",
        type=_with_newlines,
        metavar="FORMAT",
        help=r"compose the prompt from columns, as in '{question}\n{choices:A}'",
    )
    add("--response", type=_with_newlines, metavar="FORMAT", help="compose the answer likewise")
    add("--ignore", action="append", metavar="KEY", help="a key that has no bearing on training; repeatable")
    add(
        "--unanswered", action="store_true", help="keep rows that have no answer, as prompts to generate from"
    )
    add("--encoding", metavar="NAME", help="of text files that are not UTF-8 or UTF-16, such as gbk")
    add("--allow-urls", action="store_true", help="fetch images that rows give as URLs")
    add(
        "--storage-option",
        action=_Setting,
        dest="storage_options",
        metavar="KEY=VALUE",
        help="for fsspec; repeatable",
    )

    add = parser.add_argument_group("tokens and pixels").add_argument
    add(
        "--train-on",
        choices=["assistant", "last", "all"],
        help="which turns of a chat have labels; default: assistant",
    )
    add("--chat-template", metavar="FILE", help="a Jinja template in place of the model's")
    add(
        "--template-option",
        action=_Setting,
        dest="template_options",
        metavar="KEY=VALUE",
        help="for the chat template, as in enable_thinking=false; repeatable",
    )
    add(
        "--store",
        choices=["raw", "fit", "pixels"],
        help="raw keeps images byte for byte (default); fit shrinks them to the model's size, as JPEGs; "
        "pixels does so without encoding them",
    )
    add(
        "--max-pixels",
        type=int,
        metavar="N",
        help="Qwen-VL's default budget for one image, and the size that fit and pixels store",
    )
    add("--exif", choices=["apply", "ignore"], help="EXIF orientation; default: apply")
    add(
        "--processor-option",
        action=_Setting,
        dest="processor_options",
        metavar="KEY=VALUE",
        help="as in do_image_splitting=false; repeatable",
    )
    add(
        "--trust-remote-code",
        action="store_true",
        help="let the model's repository run its own tokenizer code",
    )

    add = parser.add_argument_group("limits, past which a row is rejected").add_argument
    add("--max-image-pixels", type=int, metavar="N", help="default: 200 million")
    add("--max-image-bytes", type=int, metavar="N", help="default: 256 MiB")
    add("--max-row-bytes", type=int, metavar="N", help="default: 64 MiB")
    add("--max-json-depth", type=int, metavar="N", help="default: 100")
    add("--max-images", type=int, metavar="N", help="in one sample; default: 256")


def run(options: argparse.Namespace) -> None:
    from gpucache.builder.build import build_cache

    build_cache(**{name: value for name, value in vars(options).items() if name != "run"})


def _with_newlines(text: str) -> str:
    r"""A shell passes \n as two characters. \\n keeps them."""
    return re.sub(r"(\\?)\\n", lambda match: "\\n" if match[1] else "\n", text)


class _Pairs(argparse.Action):
    """Collects KEY=VALUE pairs into a dict."""

    def parse(self, text: str) -> dict[str, Any]:
        return dict(map(self.split, text.split(",")))

    def split(self, pair: str) -> tuple[str, str]:
        key, equals, value = pair.partition("=")
        if not equals:
            raise argparse.ArgumentError(self, f"expected {self.metavar}, not {pair!r}")
        return key.strip(), value

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        flag: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, {**getattr(namespace, self.dest, {}), **self.parse(values)})


class _Setting(_Pairs):
    """One pair, whose value is JSON if it can be read as that."""

    def parse(self, text: str) -> dict[str, Any]:
        key, value = self.split(text)
        try:
            return {key: json.loads(value.lower() if value in ("True", "False") else value)}
        except ValueError:
            return {key: value}
