"""What a batch queue needs from the server around it."""

import asyncio
from collections.abc import Awaitable, Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import Context
from typing import Protocol

from serve_ext._admission.triage import Report
from serve_ext._batching.call import Call
from serve_ext._batching.policy.plan import Reason
from serve_ext._batching.policy.size import SizeLearner
from serve_ext._batching.policy.tuner import BatchSample


class Settings(Protocol):
    """The settings that a batched function's setters can change."""

    max_batch_size: int
    batch_wait_timeout_s: float
    max_concurrent_batches: int


class Host(Protocol):
    """The server in which a batched function runs."""

    bad_result: type[Exception]
    # None where budgets and priorities are switched off.
    admission_report: Report | None

    def refusal(self, waiting: int) -> Exception:
        """The error for a call that is shed."""

    def limit(self) -> float:
        """How many requests the replica admits at once."""

    def is_full(self) -> bool:
        """Whether it holds that many."""

    def stock_limit(self) -> float:
        """How many it would admit without the plugin."""

    def has_default_limit(self) -> bool:
        """False if the user set the limit, and outside a replica, where there is none."""

    def fit_window(self, sizes: SizeLearner, concurrency: int, size_of_a_request: float) -> float:
        """Take in what has been learned. Return the largest batch that there is time for."""

    def will_run(self, size: int) -> None:
        """A batch that is larger than any of stock's is about to start."""

    def has_run(self, size: int) -> None: ...

    def are_callers_on_their_way(self) -> bool:
        """Whether admitted requests are about to run, and so may join the next batch."""

    def late_callers(self, callers: Sequence[Context]) -> Awaitable[object] | None:
        """Waits for those that have their results but may not go on yet, if there are any."""

    def ran_out_of_memory(self, error: BaseException, size: float, largest: float) -> None: ...

    def isolated(self, errors: int = 0, extra_runs: int = 0) -> None:
        """Under `isolate_errors`: calls that failed alone, and runs of parts of a failed batch."""

    def blocked_its_loop(self, seconds: float | None) -> None:
        """How long the handler does so in a batch, or None if it does not."""

    def adaptive(self, loop: asyncio.AbstractEventLoop) -> bool | str: ...

    def request_of(self, call: Call) -> Hashable | None:
        """The admitted request that made the call, if one did."""

    def inherit_model(self, call: Call) -> None:
        """Give a call made inside a handler the model id of that handler's batch."""

    def leave_request(self) -> None:
        """Drop what ties the current context to one request of the server's."""

    def scope(self, calls: Sequence[Call]) -> AbstractContextManager[object]:
        """Sets up the request and trace context that the handler sees."""

    def queue_length(self, calls: int) -> None: ...

    def batch_started(
        self,
        sample: BatchSample,
        reason: Reason,
        size_in_use: int,
        filling_s: float,
        queued_s: float,
    ) -> None: ...

    def batch_ended(self, seconds: float) -> None: ...
