import asyncio

import async_solipsism

from serve_ext._ray.repeater import Repeater


def test_a_gauge_is_repeated_for_as_long_as_it_is_kept():
    async def run():
        repeater = Repeater(recorded.append, asyncio.get_running_loop)
        repeater(1)
        repeater(2)
        await asyncio.sleep(11)
        del repeater
        await asyncio.sleep(60)

    recorded, loop = [], async_solipsism.EventLoop()
    loop.run_until_complete(run())
    loop.close()
    assert recorded == [1, 2, 2, 2]
