"""PyTorch keeps some settings for each thread. A handler on our thread gets those of its loop's.

That is where `__init__` ran, and where an `async def` handler would have seen them.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

Modes = Callable[[], AbstractContextManager[None]]


def of_this_thread() -> Modes:
    torch: Any = sys.modules.get("torch")
    # Another thread may still be importing it.
    if not hasattr(torch, "inference_mode"):
        return nullcontext
    device = torch.empty(0).device
    return partial(
        _applied, torch, torch.is_inference_mode_enabled(), torch.is_grad_enabled(), device
    )


@contextmanager
def _applied(torch: Any, inference: bool, grad: bool, device: Any) -> Iterator[None]:
    # A default device slows every call of PyTorch's down, even if it is the CPU.
    on_device = nullcontext() if device.type == "cpu" else device
    with torch.inference_mode(inference), torch.set_grad_enabled(grad), on_device:
        yield
