"""A batched function's settings, and the values that its setters accept."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

SETTINGS = ("max_batch_size", "batch_wait_timeout_s", "max_concurrent_batches")
RAYS_WAIT_S = 0.01


class Extras(NamedTuple):
    """The settings that only `serve_ext.batch` takes."""

    length_fn: Callable[[Any], Any] | None = None
    isolate_errors: bool = False
    overlap: bool = False
    key_fn: Callable[..., Any] | None = None
    # The handler is a plain function or generator.
    blocks: bool = False


class Leeway(NamedTuple):
    """What the queue may choose for itself. The rest is as the user set it, or as on stock."""

    size: bool = False
    # Whether a size below stock's needs no clear gain.
    any_gain: bool = False
    shorter_wait: bool = False
    longer_wait: bool = False


def leeway(
    adaptive: bool | str, has_default_limit: bool, wait_s: float, has_lengths: bool
) -> Leeway:
    if adaptive != "auto":
        return Leeway(*[bool(adaptive)] * 4)
    return Leeway(
        size=has_lengths or has_default_limit,
        any_gain=has_lengths,
        shorter_wait=has_default_limit and wait_s <= RAYS_WAIT_S,
        longer_wait=has_default_limit and wait_s == RAYS_WAIT_S,
    )


def check(name: str, value: Any, as_stock: bool = False) -> None:
    """Ray's setters check nothing. So `as_stock` refuses only what would hang its queue."""
    is_time = name == "batch_wait_timeout_s"
    wanted = "a number of seconds, 0 or more" if is_time else "a whole number, 1 or more"
    message = f"{name} must be {wanted}, not {value!r}. The old value stays in force."
    if not isinstance(value, Real):
        raise TypeError(message)
    number = float(value)
    if as_stock:
        works = not math.isnan(number) if is_time else number != 0
    else:
        works = number >= 0 if is_time else number >= 1 and number.is_integer()
    if not works:
        raise ValueError(message)
