"""The values that a batched function's setters accept."""

from numbers import Real
from typing import Any

SETTINGS = ("max_batch_size", "batch_wait_timeout_s", "max_concurrent_batches")


def check(name: str, value: Any) -> None:
    is_time = name == "batch_wait_timeout_s"
    wanted = "a number of seconds, 0 or more" if is_time else "a whole number, 1 or more"
    message = f"{name} must be {wanted}, not {value!r}. The old value stays in force."
    if not isinstance(value, Real):
        raise TypeError(message)
    number = float(value)
    if not (number >= 0 if is_time else number >= 1 and number.is_integer()):
        raise ValueError(message)
