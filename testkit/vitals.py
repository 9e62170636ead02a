"""What a process holds, and where its tasks stand: for finding leaks and tracing hangs."""

import asyncio
import gc
from collections import Counter
from pathlib import Path

import psutil
import ray
from ray.serve._private.constants import SERVE_NAMESPACE

from testkit.actors import inside


def _unfinished_tasks() -> list[asyncio.Task]:
    """Of every event loop in this process."""
    return [each for each in gc.get_objects() if type(each) is asyncio.Task and not each.done()]


def footprint() -> dict[str, int]:
    gc.collect()
    kinds = Counter(map(type, gc.get_objects()))
    return {
        "MiB": psutil.Process().memory_info().rss >> 20,
        "tasks": len(_unfinished_tasks()),
        "our objects": sum(
            n for kind, n in kinds.items() if str(kind.__module__).startswith("serve_ext")
        ),
    }


def _stacks() -> Counter[str]:
    stacks: Counter[str] = Counter()
    for task in _unfinished_tasks():
        places, step = [], task.get_coro()
        while frame := getattr(step, "cr_frame", None):
            places.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
            step = step.cr_await
        stacks[" > ".join(places)] += 1
    return stacks


def all_stacks() -> str:
    found = {"driver": _stacks()}
    for actor in ray.util.list_named_actors(all_namespaces=True):
        name = actor["name"]
        if "PROXY" in name or "REPLICA" in name:
            try:
                found[name] = inside(ray.get_actor(name, SERVE_NAMESPACE), _stacks, timeout_s=5)
            except (ValueError, ray.exceptions.RayError) as error:
                found[name] = Counter([f"unreadable: {type(error).__name__}"])
    return "\n".join(
        f"{name}: {count} x {stack}" for name in found for stack, count in found[name].items()
    )
