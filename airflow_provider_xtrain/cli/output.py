"""Answers go to standard output; progress and remarks go to standard error. Users' text is never read as markup."""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta

import yaml
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..run.values import plain

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_COLOURS = {
    **dict.fromkeys(("finished", "ok", "valid"), "green"),
    **dict.fromkeys(("failed", "errored", "damaged", "unreadable"), "red"),
    **dict.fromkeys(("stopped", "silent", "warning"), "yellow"),
    **dict.fromkeys(("running", "starting"), "cyan"),
}


def add_json(parser: argparse.ArgumentParser, what: str = "print JSON") -> None:
    parser.add_argument("--json", action="store_true", help=what)


def print_json(value: object) -> None:
    print(json.dumps(plain(value), indent=2))


def answer(as_json: bool, data: object, *lines: str) -> None:
    """Print a command's answer: the data for `--json`, and otherwise the lines."""
    if as_json:
        print_json(data)
    else:
        say("\n".join(lines))


class _BlockDumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        if "\n" in value:
            style = "|"
        return super().represent_scalar(tag, value, style)


def print_yaml(value: object) -> None:
    print(yaml.dump(plain(value), Dumper=_BlockDumper, sort_keys=False, width=120), end="")


def say(line: str = "") -> None:
    print(_printable(line, sys.stdout.encoding), flush=True)


def remark(line: str) -> None:
    print(_printable(line, sys.stderr.encoding), file=sys.stderr, flush=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, with a column named `Status` in colour. Nothing is cut, and in a pipe nothing is wrapped."""
    width = None if sys.stdout.isatty() else 100_000
    console = Console(width=width)
    grid = Table(box=None, pad_edge=False)
    for column in columns:
        grid.add_column(column, overflow="fold")
    for row in rows:
        cells = [_cell(column, value, console.encoding) for column, value in zip(columns, row, strict=True)]
        grid.add_row(*cells)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def _cell(column: str, value: object, encoding: str) -> Text:
    text = "" if value is None else _printable(str(value), encoding)
    colour = _COLOURS.get(text, "") if column == "Status" else ""
    return Text(text, colour)


@contextmanager
def working(description: str) -> Iterator[None]:
    """Show a bar while a block of unknown length runs."""
    with progress() as bar:
        bar.add_task(description, total=None)
        yield


def progress(*, in_bytes: bool = False) -> bars.Progress:
    """A progress bar. It is drawn on a terminal only, and is gone when it is done."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    amounts = [bars.TaskProgressColumn(), bars.TimeElapsedColumn()]
    if in_bytes:
        amounts = [bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn()]
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        *amounts,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def moment(timestamp: float | None) -> str:
    return "" if timestamp is None else f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M:%S}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=max(round(seconds), 0)))


def _printable(text: str, encoding: str | None) -> str:
    """The text with escapes for control characters, and for what the terminal cannot encode."""
    text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")
