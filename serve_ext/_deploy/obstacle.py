"""What keeps a deployment's limit from being raised without its author's consent."""

import os
from typing import NamedTuple


class Obstacle(NamedTuple):
    """The first thing in a deployment's code that cannot be shown to be safe with more requests."""

    # A clause that can stand alone, such as "predict holds `self.pool` open across its batch".
    what: str
    file: str = ""
    line: int = 0
    # Each of its requests takes a thread, so a higher limit would help only with more of those.
    needs_threads: bool = False

    def __str__(self) -> str:
        return (
            f"{self.what} ({os.path.basename(self.file)}:{self.line})" if self.line else self.what
        )
