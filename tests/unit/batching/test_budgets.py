"""Budgets and priorities in the batch queue, and the public functions."""

import asyncio
import math
import pickle
from collections import Counter
from types import SimpleNamespace

import pytest
from ray import serve
from ray.serve.exceptions import BackPressureError

import serve_ext
from serve_ext._core import protocol
from serve_ext._core.request import HIGH, LOW, NORMAL, Terms, enter, terms_in_force, with_terms
from serve_ext._core.settings import AdmissionSettings
from serve_ext._ray.metadata import routed, served
from serve_ext._ray.proxy import http_terms
from testkit.simulation import now
from tests.unit.helpers import in_request, outcomes, virtual


def model(size=4, run_s=0.1, wait_s=0.01, **extras):
    batches = []

    @serve_ext.batch(max_batch_size=size, batch_wait_timeout_s=wait_s, **extras)
    async def predict(items):
        batches.append(items)
        await asyncio.sleep(run_s)
        return items

    return predict, batches


def under(call, *args, budget_s=math.inf, priority=NORMAL, shed=False):
    """As a request that has come with these terms."""

    async def run():
        enter(with_terms(Terms(now() + budget_s, priority, shed)))
        return await call(*args)

    return asyncio.ensure_future(run())


async def warmed(predict, batches, size=4):
    for _ in range(20):
        await asyncio.gather(*map(predict, ["warm"] * size))
    batches.clear()


@virtual
async def test_urgent_calls_go_first_and_lower_ones_fill_the_spare_places():
    predict, batches = model()
    await warmed(predict, batches)
    low = [under(predict, f"low {n}", priority=LOW) for n in range(12)]
    await asyncio.sleep(0.05)
    await asyncio.gather(*low, under(predict, "normal"), under(predict, "high", priority=HIGH))
    assert batches[1] == ["low 4", "low 5", "normal", "high"]


@pytest.mark.parametrize("apart", [False, True], ids=["one model", "a model each"])
@virtual
async def test_low_calls_keep_their_share(apart):
    predict, batches = model(size=8)
    await warmed(predict, batches, 8)

    def call(priority):
        return in_request(predict, priority, model=str(priority) if apart else "")

    await asyncio.gather(*(under(call, each, priority=each) for each in (LOW, HIGH) * 800))
    first = [item for batch in batches for item in batch][:800]
    # Batches of different model ids run side by side, and so do not compete.
    assert 40 <= Counter(first)[LOW] <= (400 if apart else 64)


@virtual
async def test_a_call_that_is_too_late_is_passed_over():
    predict, batches = model(size=1)
    await warmed(predict, batches, 1)
    await asyncio.gather(
        under(predict, "first"), under(predict, "late", budget_s=0.15), under(predict, "in time")
    )
    assert batches == [["first"], ["in time"], ["late"]]


@pytest.mark.parametrize("has_history", [True, False])
@virtual
async def test_a_batch_goes_early_for_a_members_budget(has_history):
    predict, batches = model(wait_s=1000)
    if has_history:
        await warmed(predict, batches)
        # These teach it that company may come after a long gap.
        await asyncio.gather(predict("a"), asyncio.sleep(5))
    start = now()
    await asyncio.gather(under(predict, "patient"), under(predict, "hurried", budget_s=1))
    assert now() - start < 1
    assert batches[-1] == ["patient", "hurried"]


@virtual
async def test_calls_that_cannot_make_it_are_shed_at_once_and_the_rest_are_in_time():
    predict, batches = model()
    await warmed(predict, batches)
    await asyncio.gather(*(under(predict, n, budget_s=60, shed=True) for n in range(80)))
    start, times = now(), {}

    async def timed(number):
        try:
            return await predict(number)
        finally:
            times[number] = now() - start

    results = await outcomes(*(under(timed, n, budget_s=0.55, shed=True) for n in range(100)))
    refused = [n for n, result in enumerate(results) if isinstance(result, BackPressureError)]
    assert results[:16] == list(range(16))
    assert refused[-80:] == list(range(20, 100))
    assert max(times[n] for n in refused[10:]) < 0.05
    assert max(times.values()) < 0.55


@pytest.mark.parametrize("budget_s", [1, math.inf], ids=["stated", "hanging up"])
@virtual
async def test_an_overloaded_batch_queue_answers_at_its_capacity(budget_s):
    predict, _ = model(size=8, run_s=0.2)
    calls = []
    for number in range(2400):
        calls.append(under(asyncio.wait_for, predict(number), 1, budget_s=budget_s))
        await asyncio.sleep(1 / 120)
    answered = sum(isinstance(each, int) for each in (await outcomes(*calls))[600:])
    assert answered > 0.95 * 40 * 15


@virtual
async def test_a_block_times_out_direct_calls_whether_they_wait_or_run():
    predict, batches = model(size=1, run_s=5)
    with serve_ext.request(timeout_s=1):
        results = await outcomes(predict("runs"), predict("waits"))
    assert [type(each) for each in results] == [TimeoutError] * 2
    assert now() == pytest.approx(1)
    assert await predict("next") == "next"
    assert batches == [["runs"], ["next"]]


@virtual
async def test_a_handler_has_the_loosest_terms_of_its_batch_and_its_tasks_do_not_keep_them():
    tasks = []

    async def later():
        await asyncio.sleep(1)
        return serve_ext.time_left()

    @serve.batch(max_batch_size=2)
    async def handler(items):
        tasks.append(asyncio.ensure_future(later()))
        return [(serve_ext.time_left(), terms_in_force().priority)] * len(items)

    both = under(handler, 1, budget_s=5, priority=HIGH), under(handler, 2, budget_s=9, priority=LOW)
    assert await asyncio.gather(*both) == [(9, HIGH)] * 2
    assert await asyncio.gather(under(handler, 1, budget_s=5), handler(2)) == [(None, NORMAL)] * 2
    assert await asyncio.gather(*tasks) == [None, None]


@virtual
async def test_with_admission_switched_off_the_queue_keeps_arrival_order(monkeypatch):
    serve_ext.deactivate()
    monkeypatch.setenv("SERVE_EXT_DISABLE", "admission")
    serve_ext.activate()
    try:
        predict, batches = model(size=1)
        await asyncio.gather(*(under(predict, n, priority=n) for n in (LOW, NORMAL, HIGH)))
    finally:
        monkeypatch.delenv("SERVE_EXT_DISABLE")
        serve_ext.activate()
    assert batches == [[LOW], [NORMAL], [HIGH]]


@virtual
async def test_blocks_nest_and_never_extend_a_budget():
    assert serve_ext.time_left() is None
    with serve_ext.request(priority="low", timeout_s=2):
        await asyncio.sleep(0.5)
        with serve_ext.request(timeout_s=10):
            assert (serve_ext.time_left(), terms_in_force().priority) == (1.5, LOW)
        with serve_ext.request(priority="high", timeout_s=1):
            assert (serve_ext.time_left(), terms_in_force().priority) == (1, HIGH)
        await asyncio.sleep(3)
        assert serve_ext.time_left() == 0
    assert serve_ext.time_left() is None


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({"priority": "urgent"}, ValueError),
        ({"priority": 0}, ValueError),
        ({"timeout_s": 0}, ValueError),
        ({"timeout_s": math.nan}, ValueError),
        ({"timeout_s": "2"}, TypeError),
        ({"timeout_s": True}, TypeError),
    ],
)
def test_a_bad_argument_raises_with_the_remedy(arguments, kind):
    with pytest.raises(kind, match=f"{next(iter(arguments))} is .*Use "):
        serve_ext.request(**arguments)


@pytest.mark.parametrize(
    "section", [{"timeout_s": 0}, {"shed": "yes"}, {"priority_header": "high"}, {"timeout": 1}]
)
def test_a_bad_option_raises_with_the_remedy(section):
    with pytest.raises(serve_ext.OptionsError, match=r"serve_ext\.admission.*(Use|Did you mean)"):
        serve_ext.options(admission=section)


@virtual
async def test_a_budget_travels_as_the_time_that_remains_and_needs_no_plugin_to_load(mocker):
    carrier = SimpleNamespace()
    routed(carrier).terms = Terms(now() + 5, LOW, shed=True, cutoff=now() + 5)
    await asyncio.sleep(2)
    sent = pickle.dumps(carrier)
    assert b"serve_ext." not in sent
    await asyncio.sleep(100)
    assert served(pickle.loads(sent)).terms == Terms(now() + 3, LOW, shed=True)
    mocker.patch.object(protocol, "TOKEN", "another release")
    assert served(pickle.loads(sent)).terms == Terms()


@pytest.mark.parametrize("value", [b"", b"soon", b"-1", b"0", b"nan", b"\xff", b"inf"])
def test_a_bad_header_counts_as_absent(value):
    headers = {b"x-request-priority": value, b"x-request-timeout-seconds": value}
    assert http_terms(headers, None) == Terms()


@pytest.mark.parametrize(
    ("rule", "allowed"),
    [("lower", [NORMAL, NORMAL, LOW]), ("any", [HIGH, NORMAL, LOW]), ("ignore", [NORMAL] * 3)],
)
def test_what_a_header_may_claim(rule, allowed):
    options, claims = AdmissionSettings(priority_header=rule), [HIGH, NORMAL, LOW]
    for is_from_outside, expected in ((True, allowed), (False, claims)):
        terms = [Terms(priority=each).under(options, is_from_outside, 0) for each in claims]
        assert [each.priority for each in terms] == expected
