"""Ways in which people use `@serve.batch`. Each runs inside a request, and returns what it saw."""

import asyncio
import contextvars
import math

from ray import serve


class _Rows(list):
    columns = ("a",)


def _returning(container):
    async def habit():
        @serve.batch(max_batch_size=2, batch_wait_timeout_s=1)
        async def convert(items):
            return container(items)

        return await asyncio.gather(convert("a"), convert("b"))

    return habit


def _resizing(size):
    async def habit():
        @serve.batch
        async def resized(items):
            return items

        resized.set_max_batch_size(size)
        return await asyncio.gather(*map(resized, range(4)))

    return habit


async def _first_parameter_named_cls():
    @serve.batch
    async def tag(cls, texts):
        return [f"{label}:{text}" for label, text in zip(cls, texts, strict=True)]

    return await tag("spam", "hello")


async def _context_variable():
    scale = contextvars.ContextVar("scale")

    @serve.batch
    async def scaled(numbers):
        request = serve.context._get_serve_request_context().request_id
        return [(number * scale.get(), request) for number in numbers]

    scale.set(3)
    return await scaled(2)


async def _stream_left_early():
    ended = asyncio.Event()

    @serve.batch()
    async def tokens(prompts):
        yield prompts
        await asyncio.sleep(0.05)
        ended.set()

    async for _ in tokens("prompt"):
        break
    return await asyncio.wait_for(ended.wait(), 5)


async def _self_call_left_for_later():
    later = []

    @serve.batch
    async def crawl(depths):
        if depths == [0]:
            later.append(asyncio.create_task(crawl(1)))
            await asyncio.sleep(1.2)
        return depths

    return [await crawl(0), await later[0]]


async def _many_model_ids():
    running = []

    @serve.batch(max_batch_size=4)
    async def predict(items):
        running.extend(items)
        await asyncio.sleep(0.02)
        fits, model = len(running) <= 4, serve.get_multiplexed_model_id()
        del running[: len(items)]
        return [fits and item == model for item in items]

    async def call(model):
        request = serve.context._RequestContext(multiplexed_model_id=model)
        serve.context._serve_request_context.set(request)
        return await predict(model)

    return all(await asyncio.gather(*map(call, "abc" * 6)))


HABITS = {
    "string of results": _returning("".join),
    "bytes of results": _returning(lambda items: "".join(items).encode()),
    "dict of results": _returning(dict.fromkeys),
    "view of results": _returning(lambda items: dict.fromkeys(items).keys()),
    "rows with columns": _returning(_Rows),
    "too few results": _returning(lambda items: items[1:]),
    "no results": _returning(lambda items: None),
    "endless size": _resizing(math.inf),
    "fractional size": _resizing(2.5),
    "cls": _first_parameter_named_cls,
    "context variable": _context_variable,
    "stream left early": _stream_left_early,
    "self-call for later": _self_call_left_for_later,
    "many model ids": _many_model_ids,
}
