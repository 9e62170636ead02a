"""What the subcommands of `serve-ext` share."""

import signal
import socket
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

FINE, FAULTS, INCOMPLETE, INTERRUPTED = 0, 1, 2, 130


def printable(text: str) -> str:
    """Users' text must not steer the terminal, or forge a line of output."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Each row is a label and its figures."""
    labelled = [(printable(label), figures) for label, *figures in rows]
    width = max(len(label) for label, _ in labelled)
    return [
        "  ".join([label.ljust(width), *(each.rjust(12) for each in figures)]).rstrip()
        for label, figures in labelled
    ]


class CannotRun(Exception):
    """A command cannot do its job. The message gives the cause and the remedy."""


class OutOfTime(CannotRun):
    """The time that the user has allowed is used up."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def say(text: str) -> None:
    """Tell of progress or of a fault, apart from the command's result."""
    print(printable(text), file=sys.stderr, flush=True)


def interruptible() -> AbstractContextManager[None]:
    """Ctrl-C and SIGTERM raise KeyboardInterrupt, even where a shell or Ray has set otherwise."""
    return _handling(signal.default_int_handler)


def uninterrupted() -> AbstractContextManager[None]:
    """A second Ctrl-C must not cut short the work that removes what was started."""
    return _handling(signal.SIG_IGN)


@contextmanager
def interrupted_afterwards() -> Iterator[None]:
    """For a step of a few seconds that could not be undone if it were left half done."""
    heard: list[object] = []
    with _handling(lambda number, _: heard.append(number)):
        yield
    if heard:
        raise KeyboardInterrupt


@contextmanager
def _handling(handler: Any) -> Iterator[None]:
    before = {each: signal.signal(each, handler) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for each, earlier in before.items():
            signal.signal(each, earlier or signal.SIG_DFL)
