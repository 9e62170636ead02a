"""Where the unfinished asyncio tasks of a local cluster stand, to trace a request that hangs."""

import asyncio
import gc
from collections import Counter
from pathlib import Path

import ray
from ray.serve._private.constants import SERVE_NAMESPACE


def _stacks(_actor: object = None) -> Counter[str]:
    stacks: Counter[str] = Counter()
    for task in gc.get_objects():
        if type(task) is asyncio.Task and not task.done():
            places, step = [], task.get_coro()
            while frame := getattr(step, "cr_frame", None):
                places.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
                step = step.cr_await
            stacks[" > ".join(places)] += 1
    return stacks


def describe() -> str:
    found = {"driver": _stacks()}
    for actor in ray.util.list_named_actors(all_namespaces=True):
        name = actor["name"]
        if "PROXY" in name or "REPLICA" in name:
            try:
                handle = ray.get_actor(name, namespace=SERVE_NAMESPACE)
                found[name] = ray.get(handle.__ray_call__.remote(_stacks), timeout=5)
            except (ValueError, ray.exceptions.RayError) as error:
                found[name] = Counter([f"unreadable: {type(error).__name__}"])
    return "\n".join(
        f"{name}: {count} x {stack}" for name in found for stack, count in found[name].items()
    )
