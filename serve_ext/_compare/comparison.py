"""The order of the runs: stock, the plugin, and stock again, so that drift hits both sides."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

from serve_ext._compare import answers, runs, worse
from serve_ext._compare.answers import Recording, Verdict
from serve_ext._compare.runs import Load, Run
from serve_ext._deploy.limits import CONSENT
from serve_ext._load import loops
from serve_ext._load.request import HttpRequest
from serve_ext._load.sample import Numbered
from serve_ext._load.sender import Answers, Sender
from serve_ext._ray.commands.comparing_rig import ComparingRig
from serve_ext._terminal import CannotRun

_FEWEST_CLIENTS, _MOST_CLIENTS = 16, 256
# So many of the requests whose answers seem to differ go to stock again, each so many times.
_SUSPECTS, _ASKED_AGAIN = 32, 16
# The app must answer one of its first requests.
_FIRST_REQUESTS = 10


@dataclass
class Side:
    """The runs of one way to deploy the app."""

    runs: list[Run] = field(default_factory=list)
    recordings: list[Recording] = field(default_factory=list)
    # The doctor's report on each deployment after the latest run, and the bottleneck that it names.
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    bottleneck: dict[str, Any] = field(default_factory=dict)


class Comparison:
    """One app, one sample and one load."""

    def __init__(
        self,
        rig: ComparingRig,
        sender: Sender,
        load: Load,
        tolerance: float,
        say: Callable[[str], None],
    ) -> None:
        self.stock, self.ours, self.consented = Side(), Side(), Side()
        self.load = load if load.rate or load.clients else load._replace(clients=_saturating(rig))
        self._rig, self._sender, self._tolerance, self._say = rig, sender, tolerance, say
        self._again = Recording()

    def run(self, tries_consent: bool) -> None:
        self._measure(self.stock, "Stock Ray")
        self._measure(self.ours, "With serve_ext")
        if tries_consent and (kept := self.needing_consent()):
            self._measure(self.consented, "With consent", kept)
        self._measure(self.stock, "Stock Ray again")
        suspects = {*self.verdict(self.ours).differences, *self.verdict(self.consented).differences}
        if suspects:
            self._say("Some answers differ. Asking stock Ray for them again.")
            asyncio.run(self._ask_again(sorted(suspects)[:_SUSPECTS]))
        if worse.ways(self.stock.runs, self.ours.runs):
            self._measure(self.ours, "With serve_ext again, as it seemed worse")

    def needing_consent(self) -> list[str]:
        reports = self.ours.reports.items()
        return [name for name, each in reports if CONSENT in (each["limit_kept"] or "")]

    def verdict(self, side: Side) -> Verdict:
        return answers.judge(self.stock.recordings, side.recordings, self._again, self._tolerance)

    def requests_at(self, places: Collection[int]) -> dict[int, HttpRequest]:
        first = islice(self._sender.requests(), max(places, default=-1) + 1)
        return {place: request for place, request in first if place in places}

    def _measure(self, side: Side, name: str, consenting: Collection[str] = ()) -> None:
        rig = self._rig
        rig.deploy(side is not self.stock, consenting)
        rig.totals()
        asyncio.run(self._send_the_first(must_answer=not self.stock.runs))
        recording = Recording(self.stock.recordings[0].answers) if self.stock.runs else Recording()
        run = asyncio.run(
            runs.measure(replace(self._sender, hear=recording), self.load, rig.totals)
        )
        if not (self.stock.runs or run.latencies_s or run.failed):
            raise CannotRun(
                f"No request ended within {self.load.seconds:g} s under this load. Give longer "
                "--seconds, or less load with --clients or --rate."
            )
        side.runs.append(run)
        side.recordings.append(recording)
        if side is not self.stock:
            side.reports, side.bottleneck = rig.diagnosis()
        self._say(f"{name}: {runs.figures([run])['rps']:g} requests a second.")

    async def _send_the_first(self, must_answer: bool) -> None:
        """A replica's first request may load code and weights, for longer than a warm-up lasts."""
        first = Answers()

        def goes_on(sent: int) -> bool:
            return not sent or (sent < _FIRST_REQUESTS and first.failed_share == 1)

        async with self._sender.sending(first) as send:
            await loops.closed_loop(send, 1, goes_on)
        if must_answer and first.failed_share == 1:
            raise CannotRun(
                f"The first {_FIRST_REQUESTS} requests all fail on stock Ray. {first.latest_error} "
                "Mend the app or the sample, or check --route and --method."
            )

    async def _ask_again(self, places: list[int]) -> None:
        suspects, until = self.requests_at(places), time.monotonic() + self.load.seconds

        def requests() -> Iterator[Numbered]:
            return cycle(suspects.items())

        def goes_on(sent: int) -> bool:
            return sent < _ASKED_AGAIN * len(suspects) and time.monotonic() < until

        async with Sender(self._sender.url, requests, self._again).sending(Answers()) as send:
            await loops.closed_loop(send, _FEWEST_CLIENTS, goes_on, self.load.seconds)


def _saturating(rig: ComparingRig) -> int:
    """Enough clients for each replica to fill its limit, or two batches, with more to come."""
    wanted = (
        max(1, each.replicas) * 2 * max([each.limit, *(f.size for f in each.functions.values())])
        for each in rig.deployments.values()
    )
    return min(_MOST_CLIENTS, max([_FEWEST_CLIENTS, *(3 * count // 2 for count in wanted)]))
