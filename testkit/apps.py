"""Apps whose model is a sleep."""

import asyncio
import os
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from ray import serve
from ray.serve.generated.serve_pb2 import UserDefinedResponse
from starlette.requests import Request
from starlette.responses import PlainTextResponse

import serve_ext

QUICK_EXIT = {"graceful_shutdown_wait_loop_s": 0.05}


async def payload(request: Any) -> Any:
    return await request.json() if isinstance(request, Request) else request


def separate_handles(name: str, count: int) -> list[Any]:
    """Handles with a router each. `serve.get_deployment_handle` returns one cached handle."""
    return [serve.handle.DeploymentHandle(name, "default") for _ in range(count)]


def batched(
    cost: Callable[[list[Any]], float],
    size: int = 32,
    wait_s: float = 0.01,
    length_fn: Any = None,
    adaptive: bool | None = None,
    **options: Any,
) -> Any:
    """Answers each request with the size of its batch."""
    settings = {"max_batch_size": size, "batch_wait_timeout_s": wait_s}
    batch = (
        serve_ext.batch(**settings, length_fn=length_fn) if length_fn else serve.batch(**settings)
    )

    @serve.deployment(**QUICK_EXIT, **options)
    class Model:
        @batch
        async def predict(self, items):
            await asyncio.sleep(cost(items))
            return [len(items)] * len(items)

        async def __call__(self, request):
            return await self.predict(await payload(request))

    tuning = {} if adaptive is None else {"adaptive": adaptive}
    return serve_ext.options(batching=tuning)(Model).bind()


def behind_ingress(model: Any, **options: Any) -> Any:
    @serve.deployment(**QUICK_EXIT, **options)
    class Ingress:
        def __init__(self, model):
            self._model = model

        async def __call__(self, request):
            return await self._model.remote(await payload(request))

    return Ingress.bind(model)


def worker(shortest_s: float, longest_s: float, **options: Any) -> Any:
    """Answers with its process id, and when the work began and ended."""

    @serve.deployment(**QUICK_EXIT, **options)
    class Worker:
        def __init__(self):
            self._random = random.Random(0)

        async def __call__(self, request):
            start = time.monotonic()
            if longest_s:
                await asyncio.sleep(self._random.uniform(shortest_s, longest_s))
            return os.getpid(), start, time.monotonic()

    return Worker.bind()


def breakable(seconds: float = 0.05, **options: Any) -> Any:
    """A deployment that answers with its process id, until `faults.break_replica` is called."""

    @serve.deployment(ray_actor_options={"num_cpus": 0}, **QUICK_EXIT, **options)
    class Model:
        def __init__(self):
            self._device, self._chance = ThreadPoolExecutor(5), random.Random(0)

        def _predict(self):
            fault = os.environ.get("FAULT")
            if fault == "fails" or (fault == "fails half" and self._chance.random() < 0.5):
                raise RuntimeError("CUDA error: device-side assert triggered")
            end = time.monotonic() + 120
            while os.environ.get("FAULT") == "hangs" and time.monotonic() < end:
                time.sleep(0.05)
            time.sleep(seconds)
            return os.getpid()

        async def predict(self, _=None):
            return await asyncio.get_running_loop().run_in_executor(self._device, self._predict)

        async def stream(self, _=None):
            yield await self.predict()

        async def __call__(self, request):
            """By HTTP and by gRPC, a failure is only a status."""
            try:
                return [await self.predict(), await payload(request)]
            except RuntimeError as error:
                return PlainTextResponse(str(error), 500)

        async def Method1(self, message, grpc_context):
            try:
                return UserDefinedResponse(num_x2=await self.predict())
            except RuntimeError:
                grpc_context.set_code(grpc.StatusCode.INTERNAL)
                return UserDefinedResponse()

    return Model
