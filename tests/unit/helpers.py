import asyncio
import functools

import pytest
from ray.serve import context

from serve_ext._batching.tuner import Limits
from serve_ext._ray.batching import ServeHost
from testkit.simulation import on_virtual_clock


def first_quick(values, count=1):
    """For `parametrize`: the others run only under `make test-all`."""
    return [
        pytest.param(
            *(each if type(each) is tuple else [each]), marks=[pytest.mark.slow] * (place >= count)
        )
        for place, each in enumerate(values)
    ]


def virtual(test):
    """Runs an async test on a virtual clock, where a hang raises at once."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        on_virtual_clock(asyncio.wait_for(test(*args, **kwargs), 100_000))

    return run


def on_a_real_loop(test):
    """For an async test with threads, which a virtual clock would not wait for."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


async def outcomes(*calls):
    return await asyncio.gather(*calls, return_exceptions=True)


async def in_request(call, *args, model="", request_id=""):
    """Makes the call as a replica would for one request. Run it as a task."""
    request = context._RequestContext(multiplexed_model_id=model, _internal_request_id=request_id)
    context._serve_request_context.set(request)
    return await call(*args)


def logged(function):
    @functools.wraps(function)
    async def wrapper(*args):
        return await function(*args)

    return wrapper


def allow(mocker, **limits):
    """Batch queues see a replica that allows this."""
    mocker.patch.object(ServeHost, "limits", lambda host, loop: Limits(**limits))
