import asyncio
import time

import pytest

from serve_ext._admission import scope
from serve_ext._batching.function import BatchedFunction


@pytest.fixture(autouse=True)
def batches_follow_the_loops_clock(mocker):
    def clock():
        try:
            return asyncio.get_running_loop().time()
        except RuntimeError:
            return time.monotonic()

    constructor = BatchedFunction.__init__
    mocker.patch.object(constructor, "__defaults__", (*constructor.__defaults__[:-1], clock))
    mocker.patch.object(scope, "clock", clock)
