"""The one clock of a process. Its readings never leave the process, and tests replace it."""

import time

now = time.monotonic
