"""Tells a broken replica from bad requests, by comparing it with its peers. Time is passed in.

Page's CUSUM (1954) finds when a replica began to fail more. A G-test then compares that run with
the peers' past, and with what they did meanwhile. An ejected replica earns its way back by Wald's
sequential test (1945). All evidence is in nats.
"""

import math
from collections import Counter, deque
from collections.abc import Hashable
from functools import lru_cache
from operator import add
from typing import Literal, NamedTuple, Protocol

# Chance gives the first once in 10 billion requests. The second is needed only when all replicas
# begin to fail at once, which is rare, so it can be lower.
_BEYOND_CHANCE, _ALONE = 23.0, 12.0
# What "far more often" means, and how long it must go on, as bad requests come in bursts.
_ODDS_RATIO, _LASTING_S = 5, 0.5
_SUSPICIOUS, _RELAPSE = 7.0, 2.0
_MEMORY = 1000
# Until the peers have been seen, they are taken to fail once in a hundred times.
_PRIOR_TRIES, _PRIOR_FAILURES = 10, 0.1
# A request is overdue once it has taken this many times as long as the slowest of its kind.
_OVERDUE, _SILENT_S, _FEWEST_ANSWERS = 3, 1.0, 20
_FIRST_TRIAL_S, _LATEST_TRIAL_S = 2.0, 20.0
# An ejected replica that has failed this many requests in a row is taken to fail them all.
_HOPELESS = 100
_WATCHED_EVERY_S, _CHECKED_EVERY_S, _MOST_WATCHED, _MOST_KINDS = 0.01, 0.1, 8, 64


class Counts(NamedTuple):
    """Requests, and how many of them failed."""

    tries: float = 0
    failures: float = 0

    def plus(self, has_failed: bool, fading: float = 1) -> "Counts":
        return Counts(self.tries * fading + 1, self.failures * fading + has_failed)

    def less(self, other: "Counts", weight: float = 1) -> "Counts":
        tries = max(0.0, self.tries - weight * other.tries)
        return Counts(tries, min(tries, max(0.0, self.failures - weight * other.failures)))

    def log_likelihood(self) -> float:
        sides = self.failures, self.tries - self.failures
        return sum(count * math.log(count / self.tries) for count in sides if count > 0)

    def evidence_against(self, peers: "Counts") -> float:
        """The evidence that these requests fail far more often than those of the peers."""
        successes, peer_successes = self.tries - self.failures, peers.tries - peers.failures
        if self.failures * peer_successes <= _ODDS_RATIO * peers.failures * successes:
            return 0.0
        both = Counts(self.tries + peers.tries, self.failures + peers.failures)
        return self.log_likelihood() + peers.log_likelihood() - both.log_likelihood()


class _Run:
    """One replica's outcomes since it began to fail."""

    def __init__(self, now: float, fleet: Counts, watched_by_peers: int) -> None:
        self.since, self.fleet, self.watched_by_peers = now, fleet, watched_by_peers
        self.counts = Counts()
        self.failures_by_tie: Counter[Hashable] = Counter()

    def but_for_the_worst_tie(self) -> Counts:
        """One model id or session may be broken, and would be so on any replica."""
        worst = max(self.failures_by_tie.values(), default=0)
        return self.counts.less(Counts(worst, worst))


class Health:
    """What one router has seen of one replica's answers."""

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.state: Literal["in", "out", "on probation"] = "in"
        # Requests keep away from it until then.
        self.out_until = -math.inf
        # Infinite if it has served no request that was sent since it began to fail.
        self.failures_in_a_row = math.inf
        self.why = ""
        self.latest_error: str | None = None
        self.score, self.pause_s = 0.0, _FIRST_TRIAL_S
        self.run: _Run | None = None
        # Its part in the fleet's recent counts, as it was when the fleet had had so many tries.
        self.recent, self.recent_at = Counts(), 0.0
        self.watched = 0
        self.unanswered: deque[Watched] = deque()
        self.counting: Watched | None = None
        # A verdict on a request that was sent before then is no news.
        self.news_since = -math.inf

    @property
    def serves_some(self) -> bool:
        """If so, it is never shut out, and is only the last choice while it is ejected."""
        return self.failures_in_a_row < _HOPELESS

    def is_shut_out(self, now: float) -> bool:
        return now < self.out_until and not self.serves_some


class Watched:
    """A request whose outcome is evidence."""

    ended_at = math.inf
    # False while another counts, as the requests of one batch fail together.
    counts = False
    is_judged = False
    # It went to an ejected replica only because the others were full.
    is_overflow = False

    def __init__(
        self, health: Health, request_id: str, kind: Hashable, tie: Hashable, now: float
    ) -> None:
        self.health, self.request_id, self.kind, self.tie = health, request_id, kind, tie
        self.sent_at, self.answers_before = now, 0

    def waited_s(self, now: float) -> float:
        return min(now, self.ended_at) - self.sent_at


class _Slowest:
    """The longest time among the latest requests of one kind."""

    def __init__(self) -> None:
        self._count, self._earlier_s, self._later_s = 0, 0.0, 0.0

    def add(self, seconds: float) -> None:
        self._count += 1
        if self._count % (_MEMORY // 2) == 0:
            self._earlier_s, self._later_s = self._later_s, 0.0
        self._later_s = max(self._later_s, seconds)

    @property
    def seconds(self) -> float:
        return max(self._earlier_s, self._later_s) if self._count >= _FEWEST_ANSWERS else math.inf


class Listener(Protocol):
    """Hears what the detector decides."""

    def ejected(self, health: Health) -> None: ...

    def kept(self, health: Health) -> None:
        """This replica is broken, but stays in use, as no more replicas may be ejected."""

    def returned(self, health: Health) -> None: ...

    def changed(self, health: Health) -> None:
        """Which requests it may get has changed."""


class OutlierDetector:
    """Finds the broken ones among one router's replicas, and decides when they are out."""

    def __init__(self, listener: Listener, first_trial_s: float = _FIRST_TRIAL_S) -> None:
        self._first_trial_s = first_trial_s
        # Those that are out or on probation, the earliest first.
        self.ejected: dict[Hashable, Health] = {}
        self.suspects: dict[Health, _Run] = {}
        self._listener, self._most, self._can_compare = listener, 0, False
        self._all = self._recent = Counts()
        self._watched = self._answers = 0
        self._watch_after = self._check_after = -math.inf
        self._slowest = lru_cache(_MOST_KINDS)(lambda kind: _Slowest())
        # Those with unanswered requests, the longest silent first.
        self._awaited: dict[Health, None] = {}

    def resize(self, replicas: int, may_eject: bool = True) -> None:
        self._most, self._can_compare = replicas // 2 if may_eject else 0, replicas > 1
        if not self._can_compare:
            self.suspects.clear()
        while len(self.ejected) > self._most:
            self._take_back(next(reversed(self.ejected.values())))

    def forget(self, health: Health) -> None:
        health.state, health.news_since = "in", math.inf
        self.ejected.pop(health.key, None)
        self._awaited.pop(health, None)
        self.suspects.pop(health, None)

    # What the router asks.

    def is_failing(self, health: Health) -> bool:
        """It is ejected, or is under suspicion and not just one of many that fail."""
        if not (run := self.suspects.get(health)):
            return health.state != "in"
        meanwhile = self._meanwhile(run)
        is_alone = not meanwhile.failures or run.counts.evidence_against(meanwhile) > 0
        return is_alone and run.counts.evidence_against(self._peers(health)) > _SUSPICIOUS

    def lacking_peers(self) -> set[Hashable]:
        """Those under suspicion that get so many of the requests that none can be compared."""
        return {
            health.key
            for health, run in self.suspects.items()
            if self._watched - health.watched - run.watched_by_peers < run.counts.tries
        }

    def wants_to_watch(self, health: Health, now: float) -> bool:
        """A sample is enough, until there is cause for doubt."""
        if now >= self._watch_after or health.score > 0:
            return self._can_compare
        return bool(health.unanswered) and now - health.unanswered[-1].sent_at > _CHECKED_EVERY_S

    def watch(self, watched: Watched) -> None:
        """Begin to watch a request that is being sent."""
        health, now, other = watched.health, watched.sent_at, watched.health.counting
        # A token bucket, so that all are watched at a low rate.
        self._watch_after = min(max(self._watch_after, now - _SILENT_S), now) + _WATCHED_EVERY_S
        watched.answers_before = self._answers
        self._watched += 1
        health.watched += 1
        if not other or other.ended_at < math.inf or now - other.sent_at > _SILENT_S:
            watched.counts, health.counting = True, watched
        if len(health.unanswered) == _MOST_WATCHED:
            del health.unanswered[_MOST_WATCHED // 2]
        health.unanswered.append(watched)
        self._awaited[health] = None
        watched.is_overflow = now < health.out_until and health.serves_some
        if health.state == "out" and not watched.is_overflow:
            watched.counts = True
            health.pause_s = min(2 * health.pause_s, _LATEST_TRIAL_S)
            self._keep_out(health, now + health.pause_s)

    def pardon(self, health: Health) -> None:
        """The next request may go to it."""
        self._keep_out(health, -math.inf)

    # What it is told.

    def ended(self, health: Health, request_id: str, now: float) -> None:
        """Perhaps by a cancellation, which is no answer."""
        for watched in health.unanswered:
            if watched.request_id == request_id:
                watched.ended_at = min(watched.ended_at, now)

    def answered(self, watched: Watched, has_failed: bool | None, now: float) -> None:
        """None for an answer that says nothing of the replica, such as a 404."""
        health = watched.health
        if watched.is_judged or health.news_since == math.inf:
            return
        watched.is_judged, watched.ended_at = True, min(watched.ended_at, now)
        self._slowest(watched.kind).add(watched.waited_s(now))
        # It says nothing of the requests that were sent after it.
        while health.unanswered and health.unanswered[0].sent_at <= watched.sent_at:
            if not (earlier := health.unanswered.popleft()).is_judged:
                self._slowest(earlier.kind).add(earlier.waited_s(now))
        self._awaited.pop(health, None)
        if health.unanswered:
            self._awaited[health] = None
        self._answers += 1
        self._count_in_a_row(watched, has_failed)
        is_news = watched.counts and watched.sent_at >= health.news_since
        if health.state == "in":
            if has_failed is not None and (is_news or (watched.counts and not has_failed)):
                self._compare(watched, has_failed, now)
        elif watched.is_overflow and health.state == "out":
            if is_news and has_failed is not None:
                health.score = min(health.score + self._step(health, has_failed), _BEYOND_CHANCE)
                if health.score <= 0:
                    self._take_back(health)
        elif is_news or (health.news_since == -math.inf and not has_failed):
            self._try_out(health, has_failed, now)
        if now >= self._check_after:
            self._check_after = now + _CHECKED_EVERY_S
            self._look_for_silence(now)

    def hear_of_peers(self, health: Health, meanwhile: Counts, lately: Counts) -> None:
        """For a detector that sees one replica only: the others' new outcomes, and their past."""
        own = Counts(*(each * self._fading(health) for each in health.recent))
        self._all = Counts(*map(add, self._all, meanwhile))
        self._recent = Counts(*map(add, own, lately))
        health.recent, health.recent_at = own, self._all.tries

    # Failures.

    def _count_in_a_row(self, watched: Watched, has_failed: bool | None) -> None:
        health, served_some = watched.health, watched.health.serves_some
        # One that was sent earlier may have been served before the replica broke.
        is_since = watched.sent_at > health.run.since if health.run else health.state != "in"
        if has_failed:
            health.failures_in_a_row += 1
        elif has_failed is False and is_since:
            health.failures_in_a_row = 0
        if health.state == "out" and health.serves_some != served_some:
            self._listener.changed(health)

    def _peers(self, health: Health) -> Counts:
        return self._recent.less(health.recent, self._fading(health))

    def _meanwhile(self, run: _Run) -> Counts:
        return self._all.less(run.fleet).less(run.counts)

    def _fading(self, health: Health) -> float:
        return math.pow(1 - 1 / _MEMORY, self._all.tries - health.recent_at)

    def _step(self, health: Health, has_failed: bool) -> float:
        """The log likelihood ratio of a replica that spoils half of the good requests."""
        if not has_failed:
            return -math.log(2)
        tries, failures = self._peers(health)
        usual = (failures + _PRIOR_FAILURES) / (tries + _PRIOR_TRIES)
        return math.log((1 + usual) / 2 / max(usual, 1 / _MEMORY))

    def _compare(self, watched: Watched, has_failed: bool, now: float) -> None:
        health, before = watched.health, self._all
        score = health.score + self._step(health, has_failed) if has_failed or health.run else 0.0
        health.recent = health.recent.plus(has_failed, self._fading(health) * (1 - 1 / _MEMORY))
        self._all = self._all.plus(has_failed)
        self._recent = self._recent.plus(has_failed, 1 - 1 / _MEMORY)
        health.score, health.recent_at = min(max(0.0, score), _BEYOND_CHANCE), self._all.tries
        self.suspects.pop(health, None)
        if not health.score:
            health.run = None
            return
        if not health.run:
            health.failures_in_a_row = math.inf
        if not health.run or health.run.counts.tries >= _MEMORY:
            health.run = _Run(now, before, self._watched - health.watched)
        run = health.run
        run.counts = run.counts.plus(has_failed)
        if health.score > _SUSPICIOUS:
            self.suspects[health] = run
        if not has_failed:
            return
        health.news_since = now
        if watched.tie:
            run.failures_by_tie[watched.tie] += 1
        if health not in self.suspects or now - run.since < _LASTING_S:
            return
        own, meanwhile = run.but_for_the_worst_tie(), self._meanwhile(run)
        is_alone = own.evidence_against(meanwhile) >= _ALONE
        if is_alone and own.evidence_against(self._peers(health)) >= _BEYOND_CHANCE:
            why = "it failed {1:g} of {0:g} requests, while its peers failed {3:g} of {2:g}"
            self._eject(health, why.format(*run.counts, *meanwhile), now, news_since=now)

    # Silence.

    def _look_for_silence(self, now: float) -> None:
        silent = []
        for health in self._awaited:
            if now - health.unanswered[0].sent_at < _SILENT_S:
                break
            if not health.is_shut_out(now) and self._is_silent(health, now):
                silent.append(health)
        for health in silent:
            seconds = now - health.unanswered[0].sent_at
            why = f"it holds requests and has answered none for {seconds:.1f} s, unlike its peers"
            health.failures_in_a_row = math.inf
            # The answer to any of them will be news.
            self._eject(health, why, now, news_since=-math.inf)

    def _is_silent(self, health: Health, now: float) -> bool:
        """One request, model id or session may be slow by its own fault, so it takes two."""
        overdue = [
            each
            for each in health.unanswered
            if each.waited_s(now) > _OVERDUE * self._slowest(each.kind).seconds
        ]
        return (
            len({each.tie or each for each in overdue}) > 1
            and now - overdue[0].sent_at >= _SILENT_S
            and self._answers - overdue[0].answers_before >= _FEWEST_ANSWERS
            and any(each.ended_at == math.inf for each in health.unanswered)
        )

    # Out and back.

    def _eject(self, health: Health, why: str, now: float, news_since: float) -> None:
        is_new = health.state == "in"
        if is_new:
            health.why, health.pause_s = why, self._first_trial_s
            if len(self.ejected) >= self._most:
                self._listener.kept(health)
                return
        health.state, health.run, health.score = "out", None, _SUSPICIOUS
        self.suspects.pop(health, None)
        health.news_since, self.ejected[health.key] = news_since, health
        self._keep_out(health, now + health.pause_s)
        if is_new:
            self._listener.ejected(health)

    def _try_out(self, health: Health, has_failed: bool | None, now: float) -> None:
        if has_failed is not None:
            health.score += self._step(health, has_failed)
        if has_failed and health.score > _SUSPICIOUS + _RELAPSE:
            self._eject(health, health.why, now, news_since=now)
        elif health.score <= 0:
            self._take_back(health)
        elif health.state == "out":
            if has_failed is False:
                health.state = "on probation"
            self.pardon(health)

    def _take_back(self, health: Health) -> None:
        del self.ejected[health.key]
        health.state, health.score = "in", 0.0
        self.pardon(health)
        self._listener.returned(health)

    def _keep_out(self, health: Health, until: float) -> None:
        health.out_until = until
        self._listener.changed(health)
