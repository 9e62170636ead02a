"""Runs one seed's app twice on one cluster, and lists what only the copy with the import did."""

import asyncio
import itertools
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import grpc
import ray
from ray import serve
from ray.serve._private.constants import RAY_SERVE_USE_GRPC_BY_DEFAULT

import serve_ext
from serve_ext._transport import sender
from testkit import actors
from testkit.cluster import Cluster, metrics, plugin_active
from testkit.differential import app, records
from testkit.differential.callers import Caller
from testkit.differential.cases import Case, Shape, draw, to_be_retried
from testkit.differential.journal import PATIENCE_S, Journal, until
from testkit.differential.values import write_private_module

# Stock has races of its own. What it does in any of these rounds is not a difference. Some are
# rare, such as a cancellation that finds a stream between two chunks, so a round fills a wave.
_STOCK_ROUNDS, _RUNS_IN_A_ROUND = 6, 24
_QUIET_S = 0.6
_CANCELLED = ["raised", "CancelledError"]
_CANCELLED_CALLER = {("Front", status) for status in ("CANCELLED", "408", "499")}
# After a large value, a router would keep off bundles for most of a run.
_PAUSE_S = 0.1


@dataclass
class Run:
    """One request, once."""

    case: Case
    seen: list[Any] = field(default_factory=list)

    @property
    def journal(self) -> Journal:
        return Journal(self.case.journal)

    def observed(self, lines: dict[str, list[list[str]]]) -> dict[str, Any]:
        logged = sorted(lines.get(self.journal.path.name, ()))
        if self.case.chunks and (self.case.fate or "").startswith("caller leaves"):
            # A replica logs nothing if the cancellation happens to find it between two chunks.
            logged = [line for line in logged if line[0] == "proxy"]
        case, seen = self.case, self.seen
        is_a_caller = case.way in ("relayed", "chained") or case.child == "handle"
        if is_a_caller and RAY_SERVE_USE_GRPC_BY_DEFAULT:
            # Ray cancels a request's calls while it walks a dict of them, which gRPC changes at
            # once. That error takes the place of the request's log line, and of its cancellation.
            logged = [line for line in logged if (line[0], line[-1]) not in _CANCELLED_CALLER]
            if case.fate == "cancels itself" or case.error == "its own cancellation":
                seen = [_CANCELLED if each == ["raised", "RuntimeError"] else each for each in seen]
        if seen[-1:] == [["raised", "AioRpcError"]]:
            # When its gRPC transport fails, Ray drops the chunks that are still unread.
            seen = seen[-1:]
        return {"the caller saw": seen, "side effects": self.journal.events(), "logs": logged}


class Report(NamedTuple):
    requests: int
    # How many of them reached a replica in a bundle, with the calls that they made.
    bundled: int
    differences: list[str]


class _Copy:
    """One of the two apps."""

    def __init__(self, name: str, cluster: Cluster, folder: Path, channel: Any) -> None:
        self.name, self.caller = name, Caller(name, cluster.url, channel)
        self._logs, self._folder, self._numbers = cluster.logs / "serve", folder, itertools.count()

    def lines(self) -> dict[str, list[list[str]]]:
        return records.access_lines(self._logs, self.name)

    def counts(self, metrics: str) -> dict[str, float]:
        return records.unlogged_counts(metrics, self._logs, self.name)

    async def run(self, wave: list[Case], like: list[Run] = (), doomed: list = ()) -> list[Run]:
        """It waits longer for whatever the runs that it should be `like` have seen."""
        paths = (str(self._folder / f"{self.name}-{number}") for number in self._numbers)
        runs = [Run(replace(case, journal=path)) for case, path in zip(wave, paths, strict=False)]
        calls = [asyncio.ensure_future(self.caller.call(run.case, run.seen)) for run in runs]

        def has_come_to_rest(run: Run, call: asyncio.Future) -> bool:
            return call.done() or (
                run.case.fate == "goes on" and run.journal.has("handler", "ready")
            )

        def has_caught_up(run: Run, other: Run) -> bool:
            events = other.journal.events()
            return all(
                run.journal.has(*each) for each in events if each[1] in ("cancelled", "began")
            )

        await until(lambda: all(map(has_come_to_rest, runs, calls)))
        await until(lambda: all(map(has_caught_up, runs, like)), PATIENCE_S / 2)
        if any(case.fate for case in wave):
            await _quiet(runs)
            for replica in doomed:
                ray.kill(replica)
            await asyncio.gather(*map(_death_of, doomed))
            for run in runs:
                run.journal.open()
            patience_s = 3 * PATIENCE_S if doomed else PATIENCE_S / 2
            await until(lambda: all(call.done() for call in calls), patience_s)
            await _quiet(runs)
        await until(lambda: doomed or all(r.journal.is_settled() for r in runs), PATIENCE_S / 2)
        for run, call in zip(runs, calls, strict=True):
            if call.cancel():
                run.seen = [*run.seen, "no answer"]
        return runs


async def _death_of(replica: Any) -> None:
    with suppress(ray.exceptions.RayActorError):
        for _ in range(1000):
            await replica.get_num_ongoing_requests.remote()


async def _quiet(runs: list[Run]) -> None:
    before = None
    while before != (before := [run.journal.events() for run in runs]):
        await asyncio.sleep(_QUIET_S)


async def _compare(cluster: Cluster, names: list[str], folder: Path, waves: list) -> list[str]:
    async with grpc.aio.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel:
        stock, ours = copies = [_Copy(name, cluster, folder, channel) for name in names]
        assert [await each.caller.model.has_plugin.remote() for each in copies] == [False, True]
        # A router bundles only once it has greeted the replica.
        greetings = [Case(protocol, "relayed") for protocol in ("handle", "http", "grpc")]
        for wave in [[*greetings, Case()] * 3] * 2:
            await asyncio.gather(stock.run(wave), ours.run(wave))
        expected, got = [await stock.run(waves[0])], []
        for wave, following in itertools.zip_longest(waves, waves[1:], fillvalue=[]):
            pair = await asyncio.gather(ours.run(wave, expected[-1]), stock.run(following))
            got.append(pair[0]), expected.append(pair[1])
        differences = []
        for runs, stock_runs in zip(got, expected, strict=False):
            differences += await _unexplained(stock, stock_runs, ours, runs)
        return differences + await _miscounted(stock, ours)


async def _retried(cluster: Cluster, names: list[str], folder: Path, wave: list) -> list[str]:
    """To its caller, a request that was retried is one that stock has served undisturbed."""
    folder.mkdir()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel:
        stock, ours = (_Copy(name, cluster, folder, channel) for name in names)
        doomed = actors.replicas("Front", ours.name)
        pairs = zip(await stock.run(wave), await ours.run(wave, doomed=doomed), strict=True)
    return [
        f"retried, {a.case}\n    on stock: {a.seen}\n    with it:  {b.seen}"
        for a, b in pairs
        if a.seen != b.seen
    ]


async def _unexplained(stock: _Copy, first: list[Run], ours: _Copy, runs: list[Run]) -> list[str]:
    on_stock = {id(run): [other] for run, other in zip(runs, first, strict=True)}
    for attempt in range(1, _STOCK_ROUNDS + 1):
        lines, stock_lines, odd = ours.lines(), stock.lines(), {}
        for run in runs:
            possible = [other.observed(stock_lines) for other in on_stock[id(run)]]
            if (observed := run.observed(lines)) not in possible and run.seen != [run.case.due]:
                odd[id(run)] = "".join(
                    f"\n    {key}, on stock: {possible[0][key]}\n    {key}, with it:  {value}"
                    for key, value in observed.items()
                    if value != possible[0][key]
                )
        runs = [run for run in runs if id(run) in odd]
        if not runs or attempt == _STOCK_ROUNDS:
            break
        again = runs * max(1, _RUNS_IN_A_ROUND // len(runs) if attempt > 1 else 1)
        for run, other in zip(again, await stock.run([run.case for run in again]), strict=True):
            on_stock[id(run)].append(other)
        await asyncio.sleep(_QUIET_S)
    return [f"{replace(run.case, journal='')}{odd[id(run)]}" for run in runs]


async def _miscounted(stock: _Copy, ours: _Copy) -> list[str]:
    end = time.monotonic() + 3 * PATIENCE_S
    while time.monotonic() < end:
        scraped = await asyncio.to_thread(metrics)
        if (counts := ours.counts(scraped)) == (stock_counts := stock.counts(scraped)):
            return []
        await asyncio.sleep(0.5)
    return [f"Counted but not logged, on stock: {stock_counts}; with it: {counts}"]


def _pause_briefly() -> None:
    sender._PAUSE_S = _PAUSE_S


@contextmanager
def _deployed(shape: Shape, names: list[str], folder: Path) -> Iterator[None]:
    def run(name: str, *how: Any) -> None:
        built = app.build(shape, folder, *how)
        serve._run(built, name=name, route_prefix=f"/{name}", _blocking=False)

    def are_running() -> bool:
        return all(serve.status().applications[name].status == "RUNNING" for name in names)

    helper = ray.remote(app.Helper).options(name="helper", namespace="differential").remote()
    options = serve_ext.options(
        transport={} if shape.bundle == "auto" else {"bundle": shape.bundle},
        retry={"attempts": shape.attempts} if shape.attempts > 1 else {},
    )
    try:
        with plugin_active(False):
            run(names[0], None, lambda deployment: deployment)
        run(names[1], serve_ext.batch if shape.is_plain_def else None, options)
        assert asyncio.run(until(are_running, 120)), serve.status()
        yield
    finally:
        for name in names:
            serve.delete(name, _blocking=False)
        ray.kill(helper)
        asyncio.run(until(lambda: not serve.status().applications.keys() & names, 120))


def compare(cluster: Cluster, seed: int, waves: int) -> Report:
    shape, drawn = draw(seed, waves)
    names = [f"stock{seed}", f"ours{seed}"]
    with tempfile.TemporaryDirectory() as path, mock.patch.object(sender, "_PAUSE_S", _PAUSE_S):
        write_private_module(folder := Path(path))
        with _deployed(shape, names, folder):
            replicas = [*actors.replicas("Front", names[1]), *actors.replicas("Model", names[1])]
            for actor in (*replicas, *actors.proxies().values()):
                actors.inside(actor, _pause_briefly)
            differences = asyncio.run(_compare(cluster, names, folder, drawn))
            rows = (row for each in replicas for row in actors.stats(each, "serve_ext_bundle_size"))
            bundled = int(sum(row["total"] for row in rows))
            if shape.attempts > 1:
                wave = to_be_retried(seed)
                differences += asyncio.run(_retried(cluster, names, folder / "retried", wave))
    return Report(sum(map(len, drawn)), bundled, [f"{shape}: {each}" for each in differences])
