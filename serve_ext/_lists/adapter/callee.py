"""Recognises what `serve_ext.map` was given."""

import inspect
from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle

from serve_ext._lists.adapter.batched import BatchedCallee
from serve_ext._lists.adapter.handle import HandleCallee
from serve_ext._lists.mapping import Callee
from serve_ext._sizing.adapter.discovery import holder_of

_STREAMS = (
    "serve_ext.map cannot map {}, as it streams. Call it for each item, and read each stream."
)


def callee_of(function: Any) -> Callee:
    if isinstance(function, DeploymentHandle):
        if function.handle_options.stream:
            raise TypeError(_STREAMS.format("a handle with stream=True"))
        return HandleCallee(function)
    inner = function
    while isinstance(inner, partial):
        inner = inner.func
    name = getattr(inner, "__qualname__", f"a {type(inner).__name__}")
    if callable(inner) and not inspect.isroutine(inner):
        inner = inner.__call__
    inner = getattr(inner, "__func__", inner)
    if not (holder := inspect.isfunction(inner) and holder_of(inner)):
        raise TypeError(
            f"serve_ext.map cannot map {name}. Pass a function under @serve_ext.batch or "
            "@serve.batch, or a handle's method such as handle.embed, without .remote."
        )
    if inspect.isasyncgenfunction(holder.handle_batch_func):
        raise TypeError(_STREAMS.format(name))
    return BatchedCallee(function, holder)
