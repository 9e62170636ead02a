"""Fair shares: a small tenant beside a flood, and the shares of two that both have a backlog.

A batch of up to 16 takes 0.15 s. Where lengths differ, it takes 5 ms and 2 ms for each unit of
length, and a request is answered with its part of that time. With three routers, each request takes
one of them at random. By HTTP, they are three replicas of an ingress.

Shares are taken after 3 s of load. Where one tenant's requests cost ten times as much, they are
taken after 8 s: its first ones are admitted at the old price, and 32 of them are 3.2 s of work.
"""

import asyncio
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack
from functools import partial

from ray import serve

import serve_ext
from benchmarks.report import Row
from testkit import apps, load
from testkit.cluster import Cluster

WEIGHTS = {"gold": 3}
SHARES = {"1:1": ("a", 1), "3:1": ("gold", 1), "1:1, at ten times the cost": ("a", 10)}
SHARES["3:1, at ten times the cost"] = "gold", 10


def _app(ingresses: int):
    @serve.deployment(max_ongoing_requests=32, **apps.QUICK_EXIT)
    class Model:
        @serve.batch(max_batch_size=16)
        async def same(self, items):
            return await asyncio.sleep(0.15, items)

        @serve_ext.batch(max_batch_size=16, length_fn=int)
        async def by_length(self, lengths):
            seconds = 0.002 * sum(lengths) + 0.005
            return await asyncio.sleep(seconds, [seconds * each / sum(lengths) for each in lengths])

        async def __call__(self, request):
            length = await apps.payload(request)
            return await (self.by_length(length) if length else self.same(length))

    @serve.deployment(num_replicas=ingresses or 1, max_ongoing_requests=500, **apps.QUICK_EXIT)
    class Ingress:
        def __init__(self, model):
            self._model = model

        async def __call__(self, request):
            return await self._model.remote(await request.json())

    fair = serve_ext.options(admission={"tenant_header": "x-tenant", "tenant_weights": WEIGHTS})
    return fair(Ingress).bind(Model.bind()) if ingresses else fair(Model).bind()


async def _measure(cluster: Cluster, by_http: bool, routers: int, has_shares: bool) -> dict:
    handles = apps.separate_handles("Model", routers)
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(load.session())

        async def send(tenant, length, _):
            if by_http:
                headers = {"x-tenant": tenant} if tenant else {}
                async with client.post(cluster.url, json=length, headers=headers) as response:
                    return await response.json()
            with serve_ext.request(tenant=tenant):
                return await random.choice(handles).remote(length)

        def clients(tenant, count, seconds, warm_up_s, length=0):
            return load.closed_loop(partial(send, tenant, length), count, seconds, warm_up_s)

        # First, as a queue keeps accounts from the first tenant that it meets.
        found = {"untagged": (await clients(None, 202, 4, 1)).rate}
        await asyncio.sleep(0.5)
        found["alone"] = (await clients("small", 2, 2, 0.5)).percentile_ms(90)
        flood, small = await asyncio.gather(clients("large", 200, 5, 2), clients("small", 2, 5, 2))
        found |= {"beside": small.percentile_ms(90), "total": flood.rate + small.rate}
        for name, (tenant, length) in SHARES.items() if has_shares else ():
            spans = (8, 8) if length > 1 else (3, 3)
            both = clients(tenant, 100, *spans, 5 * length), clients("b", 100, *spans, 5)
            work = Counter(
                dict(enumerate(sum(each.answers) for each in await asyncio.gather(*both)))
            )
            found[name] = 100 * work[0] / work.total()
        return found


def tenants(cluster: Cluster) -> Iterator[Row]:
    for by_http in True, False:
        for routers in 1, 3:
            title = f"{'HTTP' if by_http else 'handle'}, {routers} router(s)"
            app, found = partial(_app, routers * (by_http and routers > 1)), {}
            for plugin in False, True:
                with cluster.serving(app, plugin):
                    found[plugin] = asyncio.run(_measure(cluster, by_http, routers, plugin))
            stock, ours = found[False], found[True]
            slowdowns = (each["beside"] / each["alone"] for each in (stock, ours))
            yield Row(f"{title}, p90 beside a flood", "times that alone", *slowdowns, None, 3, True)
            yield Row(
                f"{title}, against no tenants", "req/s", ours["untagged"], ours["total"], 0.95
            )
            for name, (tenant, _) in SHARES.items():
                due = 100 * (weight := WEIGHTS.get(tenant, 1)) / (weight + 1)
                yield Row(f"{title}, weights {name}", "% of the time", due, ours[name], 0.9, 1.1)
