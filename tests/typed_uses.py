"""Read by mypy, never run. Under --strict, an ignore that is not needed is an error too."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from ray.serve.handle import DeploymentHandle
from typing_extensions import assert_type

import serve_ext
from serve_ext.extension import APP_BUILT, Extension, Hook, Target, after


@serve_ext.batch
async def bare(texts: list[str]) -> list[int]:
    return [len(text) for text in texts]


@serve_ext.batch(max_batch_size=4, length_fn=len, overlap=True)
async def several(texts: Sequence[str], scales: list[float]) -> tuple[float, ...]:
    return tuple(scales)


@serve_ext.batch
async def stream(texts: list[str]) -> AsyncIterator[list[bytes]]:
    yield [text.encode() for text in texts]


class Model:
    @serve_ext.batch(isolate_errors=True)
    async def embed(self, texts: list[str]) -> list[list[float]]:
        return [[0.0] for _ in texts]

    @serve_ext.batch
    async def bare(self, numbers: list[int]) -> list[str]:
        return [str(number) for number in numbers]

    @serve_ext.batch()
    async def stream(self, texts: list[str]) -> AsyncIterator[list[str]]:
        yield texts

    @serve_ext.batch(key_fn=lambda text: len(text))
    def blocking(self, texts: list[str]) -> list[int]:
        return [len(text) for text in texts]

    @serve_ext.batch(sizes=[1, 8])
    def blocking_stream(self, texts: list[str]) -> Iterator[list[str]]:
        yield texts


async def right_uses(model: Model, handle: DeploymentHandle[Any]) -> None:
    assert_type(await model.blocking("a"), int)
    assert_type(model.blocking_stream("a"), AsyncIterator[str])
    assert_type(await serve_ext.map(model.blocking, ["a"]), list[int])
    assert_type(await serve_ext.map(bare, ["a"], return_exceptions=True), list[int | Exception])
    assert_type(await serve_ext.map(handle.embed, ["a"]), list[Any])
    with serve_ext.request(priority="low", timeout_s=2):
        assert_type(serve_ext.time_left(), float | None)
    assert_type(await bare("a"), int)
    assert_type(await several("a", scales=2.0), float)
    assert_type(stream("a"), AsyncIterator[bytes])
    assert_type(await model.embed("a"), list[float])
    assert_type(await Model.embed(model, "a"), list[float])
    assert_type(await model.bare(1), str)
    assert_type(model.stream("a"), AsyncIterator[str])
    await serve_ext.warm_up(model.blocking_stream, "a")
    await serve_ext.warm_up(several, "a", scales=2.0)
    bare.set_max_batch_size(8)
    model.embed.set_batch_wait_timeout_s(0.1)
    Model.stream.set_max_concurrent_batches(2)
    assert_type(serve_ext.options(deadline={"max_s": 5})(model), Model)
    assert_type(serve_ext.status(), dict[str, serve_ext.Status])
    assert issubclass(serve_ext.OptionsError, ValueError)
    Extension(hooks=(after(APP_BUILT, print),), needs=(Target("a", "b", fields=("c",)),))


def one_result(texts: list[str]) -> int:
    return 0


async def no_list(text: str) -> list[int]:
    return []


async def wrong_uses(model: Model) -> None:
    await bare(["a"])  # type: ignore[arg-type]
    await model.embed(1)  # type: ignore[arg-type]
    await model.embed()  # type: ignore[call-arg]
    await model.stream("a")  # type: ignore[misc]
    (await bare("a")).upper()  # type: ignore[attr-defined]
    model.embed.set_max_batch_size("16")  # type: ignore[arg-type]
    serve_ext.batch(max_batch_size="16")  # type: ignore[call-overload]
    serve_ext.batch(sizes=8)  # type: ignore[call-overload]
    await serve_ext.warm_up(model.embed, 1)  # type: ignore[misc]
    serve_ext.batch(one_result)  # type: ignore[arg-type]
    serve_ext.batch()(no_list)  # type: ignore[arg-type]
    serve_ext.options(deadline={"maximum_s": 5})  # type: ignore[arg-type]
    serve_ext.options(batching={"on_conflict": "raise"})  # type: ignore[arg-type]
    serve_ext.request(priority="urgent")  # type: ignore[arg-type]
    await serve_ext.map(bare, [1])  # type: ignore[arg-type]
    Hook(APP_BUILT, lambda wrapped: None)  # type: ignore[arg-type, misc]
