"""The arguments, results and errors that a generated app uses, and how each is described."""

import asyncio
import ctypes
import hashlib
import importlib
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray
from fastapi import HTTPException
from ray.exceptions import RayError, RayTaskError, TaskCancelledError

LARGE = 200_000
# Only the model's replica has this module on its path.
PRIVATE = "only_the_model_has_this"


def write_private_module(folder: Path) -> None:
    (folder / f"{PRIVATE}.py").write_text("class Tensor: ...\nclass Fault(Exception): ...")


@dataclass
class Record:
    name: str
    rows: tuple


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


class Refusal(Exception):
    """It cannot be unpickled, as its constructor takes other arguments than it passes on."""

    def __init__(self, what, why):
        super().__init__(f"{what}: {why}")


VALUES = {
    "none": lambda: None,
    "number": lambda: 7,
    "huge number": lambda: 2**80,
    "text": lambda: "text",
    "accents": lambda: "déjà vu",
    "broken text": lambda: "\ud800",
    "bytes": lambda: b"bytes",
    "bytearray": lambda: bytearray(b"bytes"),
    "nested": lambda: {"a": [1.5, (2, None)], 3: {4}},
    "record": lambda: Record("r", (1, 2)),
    "array": lambda: np.arange(12.0).reshape(3, 4).T,
    "large array": lambda: np.ones(LARGE, np.uint8),
    "large bytes": lambda: b"x" * LARGE,
    "large text": lambda: "é" * LARGE,
    "reference": lambda: ray.put("stored"),
    "nested reference": lambda: [ray.put("stored"), np.ones(2)],
    "nested actor": lambda: [ray.get_actor("helper", "differential")],
    "an error": lambda: KeyError("returned"),
    "an error of Ray's": lambda: RayError("returned"),
    "unpicklable": threading.Lock,
    "unreadable": Unreadable,
}
RESULTS = {**VALUES, "private": lambda: importlib.import_module(PRIVATE).Tensor()}
ERRORS = {
    "builtin": lambda: KeyError("no such thing"),
    "timeout": TimeoutError,
    "status": lambda: HTTPException(418, headers={"x-reason": "teapot"}),
    "long": lambda: ValueError("x" * LARGE),
    "unreadable": lambda: Refusal("it", "because"),
    "holds a lock": lambda: ValueError(threading.Lock()),
    "holds a pointer": lambda: RuntimeError(ctypes.pointer(ctypes.c_int(1))),
    "private": lambda: importlib.import_module(PRIVATE).Fault(),
    "a task was cancelled": TaskCancelledError,
    "its own cancellation": asyncio.CancelledError,
}


def describe(value: Any) -> Any:
    """As JSON, and the same for values that a caller could not tell apart."""
    kind = type(value).__name__
    if isinstance(value, np.ndarray):
        flags = [value.flags.writeable, value.flags.f_contiguous]
        return [kind, str(value.dtype), [*value.shape], flags, describe(value.tobytes())]
    if isinstance(value, bytes | bytearray | str) and len(value) > 200:
        data = value.encode() if isinstance(value, str) else value
        return [kind, len(value), hashlib.sha1(data).hexdigest()]
    if isinstance(value, dict):
        return [kind, *([repr(key), describe(each)] for key, each in value.items())]
    if isinstance(value, list | tuple):
        return [kind, *map(describe, value)]
    if isinstance(value, ray.ObjectRef):
        return [kind, describe(value.future().result(30))]
    if isinstance(value, RayTaskError):
        return [kind, type(value.cause).__name__]
    has_a_steady_repr = isinstance(value, int | float | str | bytes | bytearray | set | Record)
    return [kind, ascii(value)] if has_a_steady_repr else kind
