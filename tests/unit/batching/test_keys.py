"""`key_fn`: calls that must not share a batch."""

import asyncio
import gc
import weakref

import pytest

import serve_ext
from testkit.simulation import now
from tests.unit.helpers import on_a_real_loop, outcomes, virtual


class Model:
    def __init__(self):
        self.batches = []


def resizer(blocks):
    def resize(self, images, size):
        self.batches.append(images)
        if size[0] == 13:
            raise OverflowError
        return [f"{image} at {size[0]}" for image in images]

    async def later(self, images, size):
        return resize(self, images, size)

    batch = serve_ext.batch(max_batch_size=8, key_fn=lambda image, size: abs(size))
    return type(
        "Resizer",
        (Model,),
        {(resize if blocks else later).__name__: batch(resize if blocks else later)},
    )()


@pytest.mark.parametrize("blocks", [False, True])
@on_a_real_loop
async def test_only_equal_keys_run_together_and_each_fails_alone(either_queue, blocks):
    model = resizer(blocks)
    resize = model.resize if blocks else model.later
    calls = zip("abcde", [1, 2, "huge", 1, 13], strict=True)
    a, b, c, d, e = await outcomes(*(resize(image, size=size) for image, size in calls))
    assert (a, b, d) == ("a at 1", "b at 2", "d at 1")
    assert (type(c), type(e)) == (TypeError, OverflowError)
    assert model.batches == [["a", "d"], ["b"], ["e"]]


@on_a_real_loop
async def test_streams_are_kept_apart_too(either_queue):
    @serve_ext.batch(key_fn=len)
    async def spell(words):
        for place in range(len(words[0])):
            yield [word[place] for word in words]

    async def read(word):
        return "".join([letter async for letter in spell(word)])

    *words, bad = await outcomes(*map(read, ["to", "three", "be", 4]))
    assert (words, type(bad)) == (["to", "three", "be"], TypeError)


@virtual
async def test_a_key_that_cannot_be_hashed_or_compared_fails_its_own_call():
    class Odd:
        def __hash__(self):
            return 1

        def __eq__(self, other):
            raise ArithmeticError

    @serve_ext.batch(key_fn=lambda key: key)
    async def echo(keys):
        return keys

    first, second, unhashable, good = await outcomes(*map(echo, [Odd(), Odd(), [], 5]))
    assert (type(first), type(second), good) == (Odd, ArithmeticError, 5)
    assert "key_fn must return a hashable key" in str(unhashable)


@virtual
async def test_a_rare_key_does_not_starve_and_is_forgotten():
    class Rare:
        pass

    @serve_ext.batch(max_batch_size=4, key_fn=lambda key: key)
    async def run(keys):
        await asyncio.sleep(0.1)
        return [None] * len(keys)

    async def client():
        while True:
            await run("common")

    clients = [asyncio.ensure_future(client()) for _ in range(12)]
    await asyncio.sleep(1.05)
    start, key = now(), Rare()
    await run(key)
    assert now() - start < 0.41
    key = weakref.ref(key)
    await asyncio.sleep(0.2)
    gc.collect()
    assert key() is None
    for task in clients:
        task.cancel()
