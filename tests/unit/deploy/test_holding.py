"""Generated handlers that hold a bounded resource: each must be right at the limit that it gets."""

import asyncio

import pytest
from ray.serve._private.build_app import build_app

from testkit.differential.holding import HOLDING, PLAIN, ROOM, draw
from testkit.simulation import on_virtual_clock

# Their failures reach nobody, and are seen in the pool's count instead.
IN_TASKS = ("a task", "a helper's task")


def limit_of(drawn, module):
    return build_app(drawn.bind(module), name="app").deployments[-1].max_ongoing_requests


@pytest.mark.parametrize("way", [*HOLDING, *PLAIN])
def test_the_limit_is_raised_only_if_nothing_is_held_across_a_wait(way, tmp_path):
    for seed in range(12):
        drawn = draw(seed, way)
        assert (limit_of(drawn, drawn.load(tmp_path)) == ROOM) == drawn.holds, drawn.source()


def is_right(module, clients):
    async def run():
        handler, numbers = module.Handler(), iter(range(3 * clients))

        async def client():
            return all([await handler(number) for number in numbers])

        seen = await asyncio.gather(*(client() for _ in range(clients)), return_exceptions=True)
        return seen == [True] * clients

    return on_virtual_clock(run())


@pytest.mark.parametrize(
    "way",
    [way for way, each in (HOLDING | PLAIN).items() if not (each.needs_a_route or way in IN_TASKS)],
)
def test_each_is_right_on_stock_and_only_the_plain_ones_are_right_beyond_it(way, tmp_path):
    drawn = draw(0, way)._replace(wait="a batch", place="__call__")
    assert is_right(drawn.load(tmp_path), ROOM)
    assert is_right(drawn.load(tmp_path), 64) != drawn.holds
