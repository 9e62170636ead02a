"""Token generation by distilgpt2 on one thread, streamed by HTTP, under random arrivals.

Four answers in five have 8 tokens, and the others 80. Every server has the same model code, works
on no finished sequence, and holds at most 16 sequences. The load is a share of what the bare model
does when all 16 places are always taken.

The example and LitServe's continuous loop both read a new prompt in the running sequences' pass.
"""

import asyncio
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import aiohttp
from ray import serve

from benchmarks.process import running
from benchmarks.report import Row
from testkit import load
from testkit.apps import QUICK_EXIT
from testkit.cluster import Cluster

_SHARES, _WARM_UP_S, _SECONDS = (0.4, 0.7), 10, 30
_STOCK = "a batched generator"


def model():
    import torch

    from examples.language_model import LanguageModel

    torch.set_num_threads(1)
    loaded = LanguageModel("distilbert/distilgpt2")
    loaded.stop_token = None
    return loaded


def _body(number: int) -> dict:
    messages = [{"role": "user", "content": f"Tell me something about the number {number}."}]
    most = 80 if number % 5 == 2 else 8
    return {"messages": messages, "max_tokens": most, "temperature": 0, "stream": True}


def sequence_of(loaded, body: dict):
    from examples.language_model import Sequence

    return Sequence(loaded.prompt(body["messages"]), body["max_tokens"])


def steps(loaded, sequences: list) -> Iterator[list[int | None]]:
    """A batch that runs until its longest sequence ends."""
    while live := [each for each in sequences if not each.finish_reason]:
        tokens = dict(zip(live, loaded.advance(live), strict=True))
        yield [tokens.get(each) for each in sequences]


def _capacity() -> float:
    """In requests a second."""
    from examples.chat import MOST_SEQUENCES

    loaded, numbers, live, tokens = model(), count(), [], 0
    start = time.monotonic()
    while (seconds := time.monotonic() - start) < 8:
        live += [
            sequence_of(loaded, _body(next(numbers))) for _ in range(len(live), MOST_SEQUENCES)
        ]
        tokens += len(loaded.advance(live))
        live = [each for each in live if not each.finish_reason]
    return tokens / seconds / statistics.mean(_body(n)["max_tokens"] for n in range(5))


def _ours():
    from examples.chat import Chat

    return Chat.options(**QUICK_EXIT).bind(model)


def _generator():
    from starlette.responses import StreamingResponse

    from examples.chat import MOST_SEQUENCES

    @serve.deployment(max_ongoing_requests=2 * MOST_SEQUENCES, **QUICK_EXIT)
    class Generator:
        def __init__(self):
            self.model, self.thread = model(), ThreadPoolExecutor(1)

        @serve.batch(max_batch_size=MOST_SEQUENCES)
        async def generate(self, sequences):
            chunks = steps(self.model, sequences)
            while tokens := await asyncio.wrap_future(self.thread.submit(next, chunks, None)):
                yield [StopIteration if each is None else each for each in tokens]

        async def __call__(self, request):
            tokens = self.generate(sequence_of(self.model, await request.json()))
            lines = (f"{ {'content': self.model.text([each])} }\n" async for each in tokens)
            return StreamingResponse(lines)

    return Generator.bind()


async def _offer(url: str, rate: float) -> tuple[float, float]:
    """Tokens a second, and the median milliseconds to the first. One that never came counts too."""
    begin, arrivals, waits = time.monotonic() + _WARM_UP_S, [], []

    async def send(number: int) -> None:
        start, first = time.monotonic(), None
        try:
            async with session.post(url, json=_body(number)) as response:
                response.raise_for_status()
                async for line in response.content:
                    if b"content" in line:
                        arrivals.append(time.monotonic())
                        first = first or arrivals[-1]
        finally:
            if start >= begin:
                waits.append((first or time.monotonic()) - start)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await load.fixed_rate(send, rate, _SECONDS, _WARM_UP_S, grace_s=8)
    tokens = sum(begin <= at < begin + _SECONDS for at in arrivals)
    return tokens / _SECONDS, 1000 * statistics.median(waits)


def chat(cluster: Cluster) -> Iterator[Row]:
    capacity, figures = _capacity(), {}

    def measure(url: str) -> list[tuple[float, float]]:
        return [asyncio.run(_offer(url, share * capacity)) for share in _SHARES]

    for name, app in ("the example", _ours), (_STOCK, _generator):
        with cluster.serving(app, plugin=name != _STOCK):
            figures[name] = measure(f"{cluster.url}/v1/chat/completions")
    for kind in "batched", "continuous":
        with running("benchmarks.chat_peer", kind, [], _body(0)) as url:
            figures[f"LitServe, {kind}"] = measure(url)
    for ours, theirs in (
        ("the example", _STOCK),
        ("the example", "LitServe, batched"),
        ("the example", "LitServe, continuous"),
    ):
        for share, (rate, ms), (our_rate, our_ms) in zip(
            _SHARES, figures[theirs], figures[ours], strict=True
        ):
            case = f"{share * capacity:.1f} req/s, {ours} against {theirs}"
            # At the lower load, the generator serves more than half of what is offered.
            has_targets = share == _SHARES[-1] and theirs == _STOCK
            yield Row(case, "tokens/s", rate, our_rate, at_least=2 if has_targets else None)
            yield Row(case, "first token, ms", ms, our_ms, at_most=0.1 if has_targets else None)
