"""Stands in for `validate_args`, with which Ray binds the arguments of each batched call.

Whether they fit depends only on their number and names, so each such shape is checked once.
"""

from typing import Any

from serve_ext._ray import features
from serve_ext._ray.this_replica import here

# The shapes of call that have fitted. Each keeps its parameters, so that their id stays theirs.
_fitting: dict[tuple[Any, ...], object] = {}
_MOST_SHAPES = 256


def validate(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    if kwargs or features.SIGNATURES not in here.profile.features:
        wrapped(*args, **kwargs)
    elif (shape := (id(args[0]), len(args[1]), *args[2])) not in _fitting:
        wrapped(*args, **kwargs)
        if len(_fitting) >= _MOST_SHAPES:
            _fitting.clear()
        _fitting[shape] = args[0]
