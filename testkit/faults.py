"""Faults to inject into a local cluster, and a count of what this process's routers send."""

import asyncio
import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ray.serve._private import router
from ray.serve._private.replica_result import ActorReplicaResult, gRPCReplicaResult

from serve_ext._hooks import wrap
from serve_ext._ray.request_router.link import ReplicaLink
from testkit.actors import inside


@contextmanager
def frozen(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def break_replica(actor: Any, fault: str) -> int:
    """Of `apps.breakable`: "fails", "fails half", "hangs", or "" to mend it. Gives its pid."""
    return inside(actor, lambda: os.environ.update(FAULT=fault) or os.getpid())


@contextmanager
def watched_routers(probe_delay_s: float = 0) -> Iterator[Counter]:
    """Counts probes and rejections, in routers made meanwhile. A wait in line is a probe too."""
    counts: Counter = Counter()

    async def probe(wrapped, _, args, kwargs):
        counts["probes"] += 1
        answer = await wrapped(*args, **kwargs)
        await asyncio.sleep(probe_delay_s)
        return answer

    def running_replica(wrapped, _, args, kwargs):
        # On the instance: unpickling a router class resets this class too.
        replica = wrapped(*args, **kwargs)
        wrap(replica, "get_queue_len", probe)
        return replica

    async def acceptance(wrapped, _, args, kwargs):
        answer = await wrapped(*args, **kwargs)
        counts["accepted" if answer.accepted else "rejected"] += 1
        return answer

    with ExitStack() as undo:
        undo.callback(wrap(router, "RunningReplica", running_replica))
        undo.callback(wrap(ReplicaLink, "ask", probe))
        for result in (ActorReplicaResult, gRPCReplicaResult):
            undo.callback(wrap(result, "get_rejection_response", acceptance))
        yield counts


@contextmanager
def competing_processes(count: int, at_most_s: int = 300) -> Iterator[None]:
    """Processes that each keep a core busy."""
    spin = f"import time\nend = time.time() + {at_most_s}\nwhile time.time() < end: pass"
    started = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()
