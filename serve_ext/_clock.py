"""The one clock of a process. Its readings are not times in any other, and tests replace it."""

import time

now = time.monotonic
