"""Draws handlers that hold a bounded resource, in each way that Python allows.

Each is right on stock Ray, whose five requests are as many as the resource has room for. A handler
is written to a file, as the plugin reads its source.
"""

import asyncio
import contextlib
import importlib.util
import random
import sys
from collections import Counter
from pathlib import Path
from textwrap import dedent, indent
from typing import Any, NamedTuple

from ray import cloudpickle, serve

from testkit import load
from testkit.cluster import Cluster, plugin_active

ROOM, BATCH_S = 5, 0.05


class Pool:
    """It raises when it has no room left, as psycopg2's pool does."""

    used = 0

    def acquire(self):
        if self.used >= ROOM:
            raise ConnectionError("the pool is exhausted")
        self.used += 1
        return True

    def release(self):
        self.used -= 1

    def get(self, _=None):
        return Lease(self)

    __getitem__ = get
    lease = property(get)

    @contextlib.contextmanager
    def one(self):
        self.acquire()
        try:
            yield
        finally:
            self.release()

    @contextlib.asynccontextmanager
    async def one_soon(self):
        with self.one():
            yield

    async def query(self):
        with self.one():
            await asyncio.sleep(BATCH_S / 10)


class Lease:
    """It has a place in the pool for as long as anything refers to it, as a buffer has memory."""

    pool = None

    def __init__(self, pool):
        pool.acquire()
        self.pool = pool

    def __del__(self):
        if self.pool:
            self.pool.release()


class Way(NamedTuple):
    """`body` sets `result` from `WAIT`. The rest goes into the module, the class and the header."""

    body: str = "result = WAIT"
    module: str = ""
    members: str = ""
    decorator: str = ""
    parameter: str = ""
    needs_a_route: bool = False


def _around(before: str, after: str = "", **more: Any) -> Way:
    return Way(f"{before}\nresult = WAIT\n{after}", **more)


HOLDING = {
    "with": Way("with self.pool.one():\n    result = WAIT"),
    "async with": Way("async with self.pool.one_soon():\n    result = WAIT"),
    "exit stack": _around(
        "stack = contextlib.ExitStack()\nstack.enter_context(self.pool.one())", "stack.close()"
    ),
    "finally": Way(
        "assert self.pool.acquire()\ntry:\n    result = WAIT\nfinally:\n    self.pool.release()"
    ),
    "statements": _around("self.pool.acquire()", "self.pool.release()"),
    "a condition": _around("if not self.pool.acquire():\n    return False", "self.pool.release()"),
    "a global": _around("assert POOL.acquire()", "POOL.release()"),
    "a count": _around(
        "assert self.active < ROOM\nself.active += 1", "self.active -= 1", members="active = 0"
    ),
    "a global count": _around(
        "global active\nassert active < ROOM\nactive += 1", "active -= 1", module="active = 0"
    ),
    "a set": _around(
        "assert len(self.busy) < ROOM\nself.busy |= {item}",
        "self.busy.discard(item)",
        members="busy = set()",
    ),
    "helpers": _around(
        "assert self.enter()",
        "self.leave()",
        members="def enter(self):\n    return self.pool.acquire()\n\n"
        "def leave(self):\n    self.pool.release()",
    ),
    "a helper as a statement": _around(
        "self.enter()",
        "_ = self.pool.release()",
        members="def enter(self):\n    self.pool.acquire()",
    ),
    "a local": _around("lease = self.pool.get()"),
    "a local by key": _around("lease = self.pool.get('key')"),
    "a local by index": _around("lease = self.pool[0]"),
    "a local by property": _around("lease = self.pool.lease"),
    "an alias of a global": _around("pool = POOL\nlease = pool.get('key')"),
    "a walrus": _around("assert (lease := self.pool.get())"),
    "unpacking": _around("first, lease = item, self.pool.get()"),
    "one branch": _around("lease = None\nif item >= 0:\n    lease = self.pool.get()"),
    "a default": _around("lease = None or self.pool.get()"),
    "a loop's variable": _around("for lease in [self.pool.get()]:\n    pass"),
    "a break": _around(
        "while True:\n    lease = self.pool.get()\n    if lease:\n        break\n    lease = None"
    ),
    "an except": _around(
        "try:\n    lease = self.pool.get()\n    1 / 0\n    lease = None\n"
        "except ArithmeticError:\n    pass"
    ),
    "a match": _around("match self.pool.get():\n    case lease:\n        pass"),
    "a list": _around("leases = []\nleases.append(self.pool.get())"),
    "a comprehension": _around("leases = [self.pool.get() for _ in 'a']"),
    "a closure": _around("def later(lease=self.pool.get()):\n    return lease"),
    "a default of a coroutine": _around(
        "async def later(lease=self.pool.get()):\n    return lease"
    ),
    "a lambda": _around("later = lambda lease=self.pool.get(): lease"),
    "a generator": _around(
        "steps = holding(self.pool)\nassert next(steps)",
        module="def holding(pool):\n    with pool.one():\n        yield True",
    ),
    "an operand": Way("result = [self.pool.get(), WAIT][1]"),
    "an argument": Way("result = second(self.pool.get(), WAIT)", module="second = lambda a, b: b"),
    "a receiver": Way("result = self.pool.get().__eq__(WAIT) is NotImplemented"),
    "a member's entry": _around(
        "self.leases[item] = self.pool.get()", "_ = self.leases.pop(item)", members="leases = {}"
    ),
    "a context variable": _around(
        "self.lease.set(self.pool.acquire())",
        "_ = self.pool.release()",
        members="@functools.cached_property\ndef lease(self):\n"
        "    return contextvars.ContextVar('lease')",
    ),
    "a coroutine's argument": Way(
        "result = await self.using(self.pool.get(), item)",
        members="async def using(self, lease, item):\n    return WAIT",
    ),
    "a coroutine's result": _around(
        "lease = await self.take()", members="async def take(self):\n    return self.pool.get()"
    ),
    "a service before": _around("await self.pool.query()"),
    "a service after": _around("", "await self.pool.query()"),
    "a task": _around("", "self.last = asyncio.create_task(self.pool.query())"),
    "a helper's task": _around(
        "",
        "self.note()",
        members="def note(self):\n    self.last = asyncio.ensure_future(self.pool.query())",
    ),
    "a decorator": Way(
        decorator="@rationed",
        module="def rationed(function):\n    @functools.wraps(function)\n"
        "    async def inner(self, item: int):\n        with POOL.one():\n"
        "            return await function(self, item)\n\n    return inner",
    ),
    "a dependency": Way(
        parameter=", _=Depends(connection)",
        module="async def connection():\n    with POOL.one():\n        yield",
        needs_a_route=True,
    ),
    "an annotated dependency": Way(
        parameter=", _: Session = None",
        module="async def connection():\n    with POOL.one():\n        yield\n\n"
        "Session = typing.Annotated[None, Depends(connection)]",
        needs_a_route=True,
    ),
    "a middleware": Way(
        module="@api.middleware('http')\nasync def rationed(request, call_next):\n"
        "    with POOL.one():\n        return await call_next(request)",
        needs_a_route=True,
    ),
    "a background task": Way(
        "result = WAIT\ntasks.add_task(self.pool.query)",
        parameter=", tasks: BackgroundTasks",
        needs_a_route=True,
    ),
    "the request's state": _around(
        "request.state.lease = self.pool.get()",
        "del request.state.lease",
        parameter=", request: Request",
        needs_a_route=True,
    ),
}
# These hold it only between two waits, and so must keep the gain.
PLAIN = {
    "nothing": Way(),
    "a block before": _around("with self.pool.one():\n    item = item + 0"),
    "a block after": _around("", "with self.pool.one():\n    result = bool(result)"),
    "a local that is dropped": _around("lease = self.pool.get()\ndel lease"),
    "a local after": _around("", "lease = self.pool.get()\ndel lease"),
}
WAITS = {
    "a batch": "await self.run(item)",
    "a list": "(await serve_ext.map(self.run, [item]))[0]",
    "a stream": "[chunk async for chunk in self.steps(item)][0]",
    "a coroutine": "await self.through(item)",
    "a deployment": "await self.model.run.remote(item)",
}
SETTINGS = {
    "bare": "BODY",
    "in a branch": "if item is None:\n    raise ValueError\nelse:\n    BODY",
    "timed": "began = time.monotonic()\nlog.debug('%s', item)\nBODY\n"
    "log.debug('%s', time.monotonic() - began)",
    "in a try": "try:\n    BODY\nexcept KeyError:\n    log.exception('failed')\n    raise",
}
PLACES = ("__call__", "a method that __call__ awaits", "a base class", "a route")

_MODULE = """\
import asyncio, contextlib, contextvars, functools, logging, time, typing
from fastapi import BackgroundTasks, Depends, FastAPI, Request
from ray import serve
import serve_ext
from testkit.differential.holding import BATCH_S, ROOM, Pool

api, log, POOL = FastAPI(), logging.getLogger(__name__), Pool()
{module}

class Batching:
    @serve.batch(max_batch_size=32)
    async def run(self, items):
        return await asyncio.sleep(BATCH_S, [True] * len(items))

class Base(Batching):
    def __init__(self, model=None):
        self.model, self.pool = model, Pool()

    @serve.batch(max_batch_size=32)
    async def steps(self, items):
        yield await asyncio.sleep(BATCH_S, [True] * len(items))

    async def through(self, item):
        return await self.run(item)

{members}
{inherited}

{ingress}
class Handler(Base):
{own}
"""


class Drawn(NamedTuple):
    way: str
    wait: str
    setting: str
    place: str

    @property
    def holds(self) -> bool:
        return self.way in HOLDING

    def source(self) -> str:
        way = {**HOLDING, **PLAIN}[self.way]
        body = "\n".join(
            indent(way.body, line[: line.index("BODY")]) if "BODY" in line else line
            for line in SETTINGS[self.setting].splitlines()
        )
        name = "__call__" if self.place in ("__call__", "a base class") else "handle"
        route = "@api.get('/')\n" * (self.place == "a route")
        method = f"{route}{way.decorator}\nasync def {name}(self, item: int{way.parameter}):\n"
        method += indent(f"{body}\nreturn result", "    ")
        is_inherited = self.place == "a base class"
        if self.place == "a method that __call__ awaits":
            method += "\n\nasync def __call__(self, item):\n    return await self.handle(item)"
        text = _MODULE.format(
            module=dedent(way.module),
            members=indent(way.members, "    "),
            inherited=indent(method, "    ") * is_inherited,
            ingress="@serve.ingress(api)" * bool(route),
            own="    pass" if is_inherited else indent(method, "    "),
        )
        return text.replace("WAIT", WAITS[self.wait])

    def load(self, folder: Path) -> Any:
        """Its module, which is pickled by value."""
        name = f"holding_{len(list(folder.iterdir()))}"
        (path := folder / f"{name}.py").write_text(self.source())
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        cloudpickle.register_pickle_by_value(module)
        spec.loader.exec_module(module)
        return module

    def bind(self, module: Any) -> Any:
        quick = {"graceful_shutdown_wait_loop_s": 0.05, "ray_actor_options": {"num_cpus": 0}}
        callees = [serve.deployment(**quick)(module.Batching).bind()] * (
            self.wait == "a deployment"
        )
        return serve.deployment(**quick)(module.Handler).bind(*callees)


def draw(seed: int, way: str | None = None) -> Drawn:
    chance = random.Random(f"{seed} {way}")
    way = way or chance.choice(list(chance.choice([HOLDING, HOLDING, PLAIN])))
    needs_a_route = {**HOLDING, **PLAIN}[way].needs_a_route
    place = "a route" if needs_a_route else chance.choice(PLACES)
    return Drawn(way, chance.choice(list(WAITS)), chance.choice(list(SETTINGS)), place)


def differences(cluster: Cluster, drawn: Drawn, folder: Path, requests: int = 250) -> list[str]:
    """Under 48 clients, an app that is right on stock must be right with the import."""
    seen = []
    for name, has_plugin in ("stock", False), ("ours", True):
        with plugin_active(has_plugin):
            handle = serve.run(drawn.bind(drawn.load(folder)), name=name, route_prefix=f"/{name}")
        try:
            seen.append(asyncio.run(_outcomes(drawn, handle, f"{cluster.url}/{name}/", requests)))
        finally:
            serve.delete(name, _blocking=False)
    right = {"True": requests}
    return [] if seen == [right, right] else [f"{drawn}: on stock {seen[0]}, with it {seen[1]}"]


async def _outcomes(drawn: Drawn, handle: Any, url: str, requests: int) -> dict[str, int]:
    numbers, seen = iter(range(requests)), Counter()
    async with load.session() as http:

        async def call(number: int) -> Any:
            if drawn.place != "a route":
                return await handle.remote(number)
            async with http.get(url, params={"item": number}, raise_for_status=True) as reply:
                return await reply.json()

        async def client() -> None:
            for number in numbers:
                (outcome,) = await asyncio.gather(call(number), return_exceptions=True)
                seen[
                    type(outcome).__name__ if isinstance(outcome, Exception) else str(outcome)
                ] += 1

        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(48))), 120)
    return dict(seen)
