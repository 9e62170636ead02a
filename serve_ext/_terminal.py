"""What the subcommands of `serve-ext` share: exit codes, and safe printing."""

FINE, FAULTS, INCOMPLETE = 0, 1, 2


def printable(text: str) -> str:
    """Users' text must not steer the terminal, or forge a line of output."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
