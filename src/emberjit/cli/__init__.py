"""The `emberjit` command. Each subcommand imports what it needs, so `--help` waits for nothing."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.version:
        from emberjit.cli.version import version_lines

        print(*version_lines(), sep="\n")
    elif "command" in options:
        options.command(options)
    else:
        parser.error("name a command")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("emberjit", description="A tracing JIT for PyTorch programs.")
    parser.add_argument(
        "--version", action="store_true", help="show versions, CPU features and back ends"
    )
    commands = parser.add_subparsers(metavar="COMMAND")

    demo = commands.add_parser("demo", help="time two programs beside eager")
    demo.set_defaults(command=_demo)

    run = commands.add_parser("run", help="run a script with its outermost modules jitted")
    # As two arguments, they would lose a `--` between them.
    run.add_argument("script", nargs=argparse.PARSER, help="followed by its own arguments")
    run.set_defaults(command=_run)

    inspect = commands.add_parser("inspect", help="describe a checkpoint or a saved program")
    inspect.add_argument("file", type=_path)
    inspect.set_defaults(command=_inspect)

    cache = commands.add_parser("cache", help="show or clear the cache of compiled kernels")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    cache.set_defaults(command=_cache)
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


@contextlib.contextmanager
def _without_traceback() -> Iterator[None]:
    """For errors that are about the user's files, and say all there is to say."""
    try:
        yield
    except (OSError, ValueError) as error:
        sys.exit(f"emberjit: {error}")


def _demo(options: argparse.Namespace) -> None:
    from emberjit import demo

    demo.main()


def _run(options: argparse.Namespace) -> None:
    script = _path(options.script[0])
    with _without_traceback():
        script.open("rb").close()
    from emberjit.cli.scripts import run_script

    run_script(script, options.script[1:])


def _inspect(options: argparse.Namespace) -> None:
    from emberjit.cli.files import describe_file

    with _without_traceback():
        lines = describe_file(options.file)
    print(*lines, sep="\n")


def _cache(options: argparse.Namespace) -> None:
    from emberjit.backends import disk_cache

    with _without_traceback():
        folder, entries, size, limit = disk_cache.usage()
        if options.action == "clear":
            disk_cache.clear()
    held = f"{entries:,} {'entry' if entries == 1 else 'entries'}, {size / 2**20:.1f} MiB"
    if options.action == "clear":
        print(f"{folder}: removed {held}")
    else:
        print(f"{folder}: {held} of at most {limit / 2**20:.0f} MiB")
