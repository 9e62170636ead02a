"""What the subcommands of `serve-ext` share."""

import socket

FINE, FAULTS, INCOMPLETE, INTERRUPTED = 0, 1, 2, 130


def printable(text: str) -> str:
    """Users' text must not steer the terminal, or forge a line of output."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class CannotRun(Exception):
    """A command cannot do its job. The message gives the cause and the remedy."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
