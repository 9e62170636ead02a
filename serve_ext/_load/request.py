"""One HTTP request of a sample."""

from pathlib import Path
from typing import NamedTuple

# A request is held whole in memory, though a sample never is.
MOST_BYTES = 64 * 2**20
Headers = tuple[tuple[str, str], ...]


class HttpRequest(NamedTuple):
    """It has no host, as it only ever goes to the app that is being tried."""

    # How messages name it, such as "line 3".
    origin: str
    # A file is read when the request is sent.
    body: bytes | Path
    headers: Headers
    method: str = "POST"
    # What follows the app's route prefix, with any query.
    path: str = ""
    # If it is an upload: the form field that holds the file.
    field: str | None = None
    # If it was recorded: the status that it got then.
    status: int = 0
    # Whether it may hold credentials. Its answer may then echo them, and is never printed.
    is_private: bool = False

    def __repr__(self) -> str:
        return f"<the request of {self.origin}>"
