"""Faults to inject into a local cluster, and a count of what this process's routers send."""

import asyncio
import os
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ray.serve._private.replica_result import ActorReplicaResult, gRPCReplicaResult
from ray.serve._private.request_router.replica_wrapper import RunningReplica

from serve_ext._hooks import wrap
from serve_ext._ray.line import ReplicaLink


@contextmanager
def frozen(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@contextmanager
def watched_routers(probe_delay_s: float = 0) -> Iterator[Counter]:
    """Counts probes and rejections. The plugin's waits in line count, and are delayed, as probes."""
    counts: Counter = Counter()

    async def probe(wrapped, _, args, kwargs):
        counts["probes"] += 1
        answer = await wrapped(*args, **kwargs)
        await asyncio.sleep(probe_delay_s)
        return answer

    async def acceptance(wrapped, _, args, kwargs):
        answer = await wrapped(*args, **kwargs)
        counts["accepted" if answer.accepted else "rejected"] += 1
        return answer

    with ExitStack() as undo:
        undo.callback(wrap(RunningReplica, "get_queue_len", probe))
        undo.callback(wrap(ReplicaLink, "ask", probe))
        for result in (ActorReplicaResult, gRPCReplicaResult):
            undo.callback(wrap(result, "get_rejection_response", acceptance))
        yield counts
