"""The app that does what each request's `Case` says. It never imports the plugin itself."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import ray
from fastapi import FastAPI, Request
from ray import serve
from ray.serve.generated.serve_pb2 import UserDefinedResponse
from starlette.responses import JSONResponse, Response, StreamingResponse

from testkit.differential.cases import THREADING, Case, Shape
from testkit.differential.habits import HABITS
from testkit.differential.journal import Journal, block_until, until
from testkit.differential.values import ERRORS, RESULTS, describe

BATCH_SIZE = 16


class Helper:
    """A plain Ray actor for handlers to call."""

    async def wait(self, path: str, name: str) -> None:
        await Journal(path).wait(name)


def _block(path: str, name: str) -> None:
    Journal(path).block(name)


def _outcome(case: Case) -> Any:
    if case.error:
        raise ERRORS[case.error]()
    is_large = case.fate == "large result's reference is cancelled"
    return RESULTS["large array" if is_large else case.result]()


class Worker:
    """The handlers of both deployments. `build` adds the batched ones."""

    def __init__(self, model: Any = None, private_folder: str | None = None) -> None:
        self.model, self.rows, self.kept, self.answered = model, {}, [], None
        self.helper = ray.get_actor("helper", "differential")
        if private_folder:
            sys.path.append(private_folder)

    async def has_plugin(self) -> bool:
        return "serve_ext" in sys.modules

    async def wait(self, path: str, name: str) -> None:
        await Journal(path).wait(name)

    async def pass_on(self, value: Any) -> Any:
        return describe(value)

    async def unary(self, case: Case, argument: Any = None) -> Any:
        if case.way in ("relayed", "chained") and self.model:
            response = self.model.unary.remote(case, argument)
            return await (
                self.model.pass_on.remote(response) if case.way == "chained" else response
            )
        if case.handler == "reuses rows":
            return await self.fill(case)
        if case.handler == "in turn":
            return self._after_the_last_answer(case)
        with Journal(case.journal).work("handler"):
            await self._prepare(case, argument)
            await self._meet_fate(case)
            return await HABITS[case.habit]() if case.habit else _outcome(case)

    async def stream(self, case: Case, argument: Any = None) -> AsyncIterator[Any]:
        if case.way == "relayed" and self.model:
            async for chunk in self.model.options(stream=True).stream.remote(case, argument):
                yield chunk
            return
        with Journal(case.journal).work("handler"):
            await self._prepare(case, argument)
            if case.handler == "batched":
                async for chunk in self.count(case):
                    yield chunk
            else:
                for chunk in range(case.chunks):
                    yield chunk
            if case.fate == "caller leaves a fast stream":
                Journal(case.journal).note("handler", "ready")
                while not Journal(case.journal).is_open():
                    yield await asyncio.sleep(0.005)
            else:
                await self._meet_fate(case)
            yield _outcome(case)

    def sync_unary(self, case: Case, argument: Any = None) -> Any:
        Journal(case.journal).note("handler", "saw", describe(argument))
        return _outcome(case)

    def sync_stream(self, case: Case, argument: Any = None) -> Any:
        yield from range(case.chunks)
        yield self.sync_unary(case, argument)

    async def _prepare(self, case: Case, argument: Any) -> None:
        journal, request = Journal(case.journal), serve.context._get_serve_request_context()
        journal.note("handler", "saw", describe(argument), request.request_id == journal.path.name)
        if case.handler == "batched" and not case.chunks:
            journal.note("batch", "gave its own result", await self.echo(case) == case)
        if case.child:
            child = self._call(case, case.child, "child")
            if case.keeps_child:
                self.kept.append(child)
            del child
            await until(lambda: journal.has("child", "began"))

    async def _meet_fate(self, case: Case) -> None:
        if not case.fate:
            return
        journal = Journal(case.journal)
        try:
            journal.note("handler", "ready")
            if case.fate == "cancels itself":
                raise asyncio.CancelledError
            if case.fate != "large result's reference is cancelled":
                await until(journal.is_open, 60)
        finally:
            if case.cleans_up:
                # Ray cancels the calls that it finds at about this moment.
                with suppress(asyncio.CancelledError):
                    await asyncio.sleep(0.3)
                self.kept.append(self._call(case, "actor", "cleanup"))
                await until(lambda: journal.has("cleanup", "began"))

    def _call(self, case: Case, kind: str, name: str) -> Any:
        if kind == "task":
            return ray.remote(_block).options(num_cpus=0).remote(case.journal, name)
        return (self.model if kind == "handle" else self.helper).wait.remote(case.journal, name)

    def _after_the_last_answer(self, case: Case) -> bool:
        """Blocks the loop until the request that ran before this one has been answered."""
        earlier, self.answered = self.answered, Journal(case.journal)
        return not earlier or block_until(lambda: earlier.has("caller", "answered"), 3)

    def write_rows(self, cases: list[Case]) -> list[Any]:
        size = cases[0].row_bytes
        if size not in self.rows:
            self.rows[size] = np.zeros((BATCH_SIZE, size), np.uint8)
        rows = self.rows[size][: len(cases)]
        rows[:] = [[case.number] for case in cases]
        return list(rows)

    async def over_http(self, request: Request) -> Any:
        case = Case(**json.loads(request.headers["x-case"]))
        if case.checks_for_disconnect:
            Journal(case.journal).note(
                "handler", "is disconnected", await request.is_disconnected()
            )
        body = await request.body()
        if case.chunks:
            lines = (json.dumps(describe(each)) + "\n" async for each in self.stream(case, body))
            return StreamingResponse(lines, headers={"x-reason": "stream"})
        result = await self.unary(case, body)
        if type(result) is bytes:
            return Response(result)
        return JSONResponse(describe(result), 201, {"x-reason": "made"})

    async def over_grpc(self, message: Any, grpc_context: Any) -> Any:
        grpc_context.set_trailing_metadata([("x-reason", "made")])
        result = await self.unary(Case(**json.loads(message.name)), message.foo)
        return UserDefinedResponse(greeting=json.dumps(describe(result)))

    async def stream_over_grpc(self, message: Any) -> AsyncIterator[Any]:
        async for chunk in self.stream(Case(**json.loads(message.name)), message.foo):
            yield UserDefinedResponse(greeting=json.dumps(describe(chunk)))


def build(shape: Shape, folder: Path, plain_def: Callable | None, decorate: Callable) -> Any:
    """`plain_def` is the decorator for a blocking batch handler, where there is one."""

    def fill(self, cases):
        time.sleep(0.02)
        return self.write_rows(cases)

    async def fill_later(self, cases):
        await asyncio.sleep(0.02)
        return self.write_rows(cases)

    fill_later.__name__ = "fill"
    batch = (plain_def or serve.batch)(max_batch_size=BATCH_SIZE)

    class Batching(Worker):
        @serve.batch(max_batch_size=BATCH_SIZE)
        async def echo(self, cases):
            return [await asyncio.sleep(0.005, case) for case in cases]

        @serve.batch(max_batch_size=BATCH_SIZE)
        async def count(self, cases):
            for chunk in range(max(case.chunks for case in cases)):
                yield [chunk if chunk < case.chunks else StopIteration for case in cases]

    Batching.fill = batch(fill if plain_def else fill_later)

    class Model(Batching):
        pass

    class Front(Batching):
        Method1, Streaming = Worker.over_grpc, Worker.stream_over_grpc
        # A sync handler would keep the front's limit as it is.
        sync_unary = sync_stream = write_rows = None

    if shape.is_fastapi:
        api = FastAPI()

        @api.post("/")
        async def route(request: Request):
            return await serve.get_replica_context().servable_object.over_http(request)

        Front = serve.ingress(api)(Front)
    else:
        Front.__call__ = Worker.over_http
    deployment = serve.deployment(
        graceful_shutdown_wait_loop_s=0.05,
        graceful_shutdown_timeout_s=2,
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": THREADING[shape.threading]}},
        **({"max_ongoing_requests": shape.limit} if shape.limit else {}),
    )
    model = decorate(deployment(Model)).bind(None, str(folder))
    return decorate(deployment(Front)).options(name="Front").bind(model)
