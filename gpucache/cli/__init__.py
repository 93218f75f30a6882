"""The `gpucache` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from gpucache import __version__
from gpucache._text import printable
from gpucache.cli import build, doctor, info, llamafactory, show, verify
from gpucache.errors import GpuCacheError, OptionError

COMMANDS = (build, info, verify, show, doctor, llamafactory)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gpucache", description="Build and inspect caches for vision-language fine-tuning."
    )
    parser.add_argument("--version", action="version", version=f"gpucache {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    return exit_status(lambda: options.run(options))


def exit_status(command: Callable[[], int | None]) -> int:
    """0 on success, 1 for a fault in the data or the cache, 2 for wrong usage. No traceback for those."""
    try:
        status = command() or 0
        sys.stdout.flush()
    except GpuCacheError as error:
        print(f"gpucache: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    except KeyboardInterrupt:
        print("gpucache: interrupted. A build resumes when the same command is run again.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status
