"""Makes one request by its protocol, does to it what its fate says, and notes what it sees."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import grpc
import ray
from ray import serve
from ray.serve.generated import serve_pb2, serve_pb2_grpc

from testkit.differential.cases import Case
from testkit.differential.journal import Journal, until
from testkit.differential.values import VALUES, describe

_TIMEOUT_S = 4


class Caller:
    """The ways in to one app."""

    def __init__(self, app: str, url: str, channel: grpc.aio.Channel) -> None:
        self._app, self._url = app, f"{url}/{app}/"
        self._stub = serve_pb2_grpc.UserDefinedServiceStub(channel)
        self.front = serve.get_deployment_handle("Front", app)
        self.model = serve.get_deployment_handle("Model", app)

    async def call(self, case: Case, seen: list[Any]) -> None:
        journal, protocol = Journal(case.journal), getattr(self, f"_by_{case.protocol}")
        received = []

        async def read() -> None:
            try:
                async for each in protocol(case):
                    received.append(each)
                    # How far a fast stream got is a matter of timing.
                    if case.fate != "caller leaves a fast stream":
                        seen.append(each)
            except BaseException as error:
                seen.append(["raised", describe(error)])

        reading = asyncio.ensure_future(read())
        try:
            if (case.fate or "").startswith("caller leaves"):
                await until(lambda: journal.has("handler", "ready") or reading.done())
                # Or a proxy that is short of CPU might see it leave before the response began.
                await until(lambda: len(received) >= case.chunks or reading.done())
                await asyncio.sleep(0.1)
                reading.cancel()
            await asyncio.wait([reading])
            journal.note("caller", "answered")
        finally:
            reading.cancel()

    async def _by_handle(self, case: Case) -> AsyncIterator[Any]:
        request = serve.context._RequestContext(request_id=Journal(case.journal).path.name)
        serve.context._serve_request_context.set(request)
        method = "sync_" * (case.handler == "sync") + ("stream" if case.chunks else "unary")
        handle = self.front if case.way in ("front", "relayed", "chained") else self.model
        handle = handle.options(method_name=method, stream=bool(case.chunks))
        args = case, VALUES[case.argument]()
        if case.way == "broadcast":
            yield describe(await handle.broadcast(method, *args).results_async())
            return
        if case.way == "dispatch":
            async with handle.choose_replica(*args) as selection:
                response = handle.dispatch(selection, *args)
                await response._fetch_future_result_async()
        else:
            response = handle.remote(*args)
        try:
            if case.chunks:
                async for chunk in self._chunks_of(response, case):
                    yield describe(chunk)
            else:
                result = await self._result_of(response, case)
                yield describe(_whose(result) if case.row_bytes else result)
        except asyncio.CancelledError:
            response.cancel()
            raise

    async def _chunks_of(self, response: Any, case: Case) -> AsyncIterator[Any]:
        if case.way == "blocking caller":
            end = object()
            while (chunk := await asyncio.to_thread(next, response, end)) is not end:
                yield chunk
            return
        yield await anext(response)
        if case.fate == "caller drops the stream":
            await until(lambda: Journal(case.journal).has("handler", "ready"))
        elif case.way == "reference":
            references = await response._to_object_ref_gen()
            for _ in range(case.chunks - 1):
                yield await (await anext(references))
            if case.fate == "reference is cancelled":
                await until(lambda: Journal(case.journal).has("handler", "ready"))
                ray.cancel(references)
            async for reference in references:
                yield await reference
        else:
            async for chunk in response:
                yield chunk

    async def _result_of(self, response: Any, case: Case) -> Any:
        if case.way == "blocking caller":
            return await asyncio.to_thread(response.result, timeout_s=60)
        if case.way != "reference":
            return await response
        if case.fate == "large result's reference is cancelled":
            await response
        elif case.fate:
            await until(lambda: Journal(case.journal).has("handler", "ready"))
        reference = await response._to_object_ref()
        if case.fate:
            await asyncio.sleep(0.3)
            ray.cancel(reference)
        return await reference

    async def _by_http(self, case: Case) -> AsyncIterator[Any]:
        async def pieces() -> AsyncIterator[bytes]:
            for piece in (b"in ", b"pieces"):
                yield await asyncio.sleep(0.02, piece)

        headers = {
            "x-case": json.dumps(vars(case)),
            "x-request-id": Journal(case.journal).path.name,
        }
        if case.fate == "times out":
            headers["x-request-timeout-seconds"] = str(_TIMEOUT_S)
        body = pieces() if case.argument == "pieces" else VALUES[case.argument]()
        async with (
            aiohttp.ClientSession() as session,
            session.post(self._url, data=body, headers=headers) as response,
        ):
            shown = {key.lower(): value for key, value in response.headers.items()}
            shown["x-request-id"] = shown.get("x-request-id") == headers["x-request-id"]
            del shown["date"]
            if not response.ok:
                # Ray's text for an error may name the request.
                shown.pop("content-length", None)
            if not case.chunks:
                yield [response.status, shown, response.ok and describe(await response.read())]
                return
            async for line in response.content:
                yield [response.status, shown, response.ok and line.decode()]

    async def _by_grpc(self, case: Case) -> AsyncIterator[Any]:
        text = "x" * 200_000 if case.argument == "large bytes" else case.argument
        message = serve_pb2.UserDefinedMessage(name=json.dumps(vars(case)), foo=text)
        metadata = ("application", self._app), ("request_id", Journal(case.journal).path.name)
        method = self._stub.Streaming if case.chunks else self._stub.Method1
        call = method(message, metadata=metadata)
        try:
            if case.chunks:
                async for chunk in call:
                    yield chunk.greeting
            else:
                yield (await call).greeting
        except grpc.aio.AioRpcError as error:
            yield error.code().name
        finally:
            call.cancel()
        yield dict(tuple(await call.trailing_metadata())).get("x-reason")


def _whose(row: Any) -> Any:
    return int(row[0]) if row.min() == row.max() else "several callers'"
