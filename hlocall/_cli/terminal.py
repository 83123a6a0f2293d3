"""What the commands print."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO, TypeVar

import rich.progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hlocall._errors import Message
from hlocall._module.display import printable

T = TypeVar("T")


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = "\n".join(map(printable, text.split("\n")))
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def for_commands(message: object) -> str:
    """An error or a warning, with the advice that a user of the command line can follow."""
    return message.text("command") if isinstance(message, Message) else str(message)


def table(rows: Iterable[Sequence[object]]) -> str:
    grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    lines = Console(width=sys.maxsize).render_lines(grid, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


@contextlib.contextmanager
def on_signal(number: int, handler: Any) -> Iterator[None]:
    """Handle a signal so, unless the process was started to ignore it."""
    before = signal.getsignal(number)
    with contextlib.ExitStack() as stack:
        if before not in (signal.SIG_IGN, None) and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Make the signals that end a command raise an exception, so that it cleans up."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(on_signal(signal.SIGINT, signal.default_int_handler))
        for name in {"SIGTERM", "SIGHUP"}.intersection(dir(signal)):
            stack.enter_context(on_signal(getattr(signal, name), lambda number, _: sys.exit(128 + number)))
        yield


class Progress(rich.progress.Progress):
    def over(self, items: Sequence[T]) -> Iterable[T]:
        return self.track(items, task_id=self.task_ids[0])


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Progress]:
    """Show what is being done, and for how long, if stderr is a terminal."""
    console = Console(stderr=True)
    columns = "{task.description}", rich.progress.BarColumn(), rich.progress.TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        console.show_cursor()  # An interrupt ends the process at once, and would leave the cursor hidden.
        bar.add_task(doing, total=None)
        yield bar
