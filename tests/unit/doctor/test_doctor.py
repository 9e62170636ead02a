import json
import re
import subprocess

import pytest

from serve_ext._cli import main
from serve_ext._doctor import table, times
from serve_ext._doctor.diagnosis import diagnose
from serve_ext._doctor.facts import Application, Cluster, Deployment, Pending, Process
from testkit.cluster import free_port, program

# In the last sentence or the last two.
SOMETHING_TO_DO = re.compile(
    r"\b(add|set|lower|raise|run|look|see|mend|make|let|wait|await|install|would keep|move|write)\b"
    r"[^.]*(\.\S[^.]*)*\.( [^.]*\.){0,2}$",
    re.IGNORECASE,
)
ACTIVE = {"extensions": ["router"]}


def report(limit=64, imported=True, router_s=0.0, queue_s=0.0, reason="full", proxy=ACTIVE, **more):
    measured = {"batches": 9, "mean_size": 4, "size_in_use": 32, "queue_s": queue_s, "model_s": 0.2}
    measured |= {"age_s": 0, "isolated_errors": 0, "extra_runs": 0, "reasons": {reason: 9}}
    measured |= {"quicker_size": None, "keeps_its_wait": False}
    measured |= {"blocked_s": more.pop("blocked_s", None), **more.pop("measured", {})}
    batch = {"name": "embed", "size": 32, "concurrent": 1, "counts_requests": True}
    router = {"application": "app", "deployment": "Model", "requests": 5, "wait_s": router_s}
    rows = [
        {
            "name": "router",
            **router,
            "age_s": 0,
            "queued": 0,
            "ejects": True,
            "ejected": more.pop("ejected", []),
        },
        *filter(None, [more.pop("load", None), more.pop("waiting", None)]),
        *more.pop("traffic", [traffic(router=router_s, batch_queue=queue_s, model=0.2)]),
    ]
    if imported:
        rows.append({"name": "batches", "functions": [{**batch, "measured": measured}]})
    replica = Process("replica a", {**ACTIVE, "functions": [batch], "stats": rows})
    p99_ms = more.pop("p99_ms", None)
    fields = {"on_default_target": False, "replicas": [replica], **more}
    model = Deployment("app", "Model", imported, True, limit, "default", **fields)
    processes = Process("controller", ACTIVE), [Process("proxy on b", proxy)]
    return diagnose(Cluster(*processes, [model], [Application("app", "RUNNING")]), p99_ms)


def waiting(queued=0, longest_s=None, dropped=0, deployment="Model"):
    row = {"name": "waiting", "application": "app", "deployment": deployment, "queued": queued}
    return row | {"longest_s": longest_s, "dropped": dropped, "dropped_age_s": 0}


def traffic(failed=0, dropped=0, abandoned=0, stalled_s=0, blocking_s=0, unseen_share=0, **parts):
    parts = dict.fromkeys(times.PARTS, 0) | parts
    row = {"name": "traffic", "seconds": 10, "age_s": 0, "requests": 100, "parts_s": parts}
    row |= {
        "failed": failed,
        "dropped": dropped,
        "abandoned": abandoned,
        "latest_error": "KeyError: 'id'",
    }
    row |= {"stalled_s": stalled_s, "blocking_s": blocking_s, "unseen_share": unseen_share}
    return row | {"percentiles_s": [sum(parts.values())] * 100}


def load(busy, idle_s=0):
    sample = {"offered": 100, "begun": 100, "held_s": 100, "batches_s": 10 * busy}
    figures = {"seconds": 10, "sample": sample, "age_s": 0, "capacity": 10, "idle_s": idle_s}
    return {"name": "load", **figures}


@pytest.mark.parametrize(
    ("facts", "advice"),
    [
        ({}, "None"),
        ({"limit": 5, "router_s": 4}, "Set max_ongoing_requests=64"),
        ({"limit": 5, "imported": False}, "Or add `import serve_ext`"),
        ({"imported": False}, "Add `import serve_ext` to measure"),
        ({"ejected": [{"replica": "a", "why": "", "latest_error": None}]}, "restart replica a"),
        ({"proxy": {}}, "where the proxy on b runs"),
        ({"on_default_target": True}, "target_ongoing_requests to about 32"),
        ({"limit": 32, "router_s": 1}, "64 would keep the model busy"),
        ({"queue_s": 1, "reason": "timeout"}, "Lower batch_wait_timeout_s"),
        ({"router_s": 4, "blocked_s": 0.2}, "for 200 ms at a time"),
        ({"router_s": 4}, "Add replicas"),
        (
            {"router_s": 4, "measured": {"quicker_size": 2}},
            "in batches of 2. Let the plugin choose",
        ),
        (
            {
                "queue_s": 1,
                "reason": "timeout",
                "measured": {"keeps_its_wait": True, "mean_size": 1},
            },
            'do not come. Let the plugin choose: serve_ext.options(batching={"adaptive": True})',
        ),
        ({"router_s": 4, "load": load(1)}, "for it. This load needs 2."),
        ({"router_s": 4, "load": load(1), "target_utilization": 0.4}, "needs 3 replicas. If they"),
        ({"load": load(3)}, "This load needs 5."),
        ({"traffic": [traffic(model=0.2, dropped=50)]}, "Add replicas"),
        ({"traffic": [traffic(model=0.2, failed=100)]}, "100% of its requests fail. The latest"),
        ({"traffic": [traffic(code=0.8, model=0.2)]}, "800 ms of each request, outside its"),
        ({"traffic": [traffic(router=9, code=0.8, model=0.2)]}, "set max_ongoing_requests=128"),
        ({"traffic": [traffic(code=1.6, stalled_s=1.6, blocking_s=0.2)]}, "loop for 200 ms"),
        ({"traffic": [traffic(model=0.2, unseen_share=1)], "load": load(1)}, "that is unseen"),
        ({"proxy": {}, "router_s": 4}, "wait 4000 ms for it. Install serve_ext"),
        ({"limit": 4, "maps_lists": True}, "None"),
        ({"limit": 4, "measured": {"mean_size": 28}}, "None"),
        ({"router_s": 4, "load": load(0.3)}, "None: the replicas are at 30%"),
        ({"router_s": 4, "load": load(0, idle_s=25)}, "idle for 25 s"),
        ({"load": load(0, idle_s=None), "traffic": []}, "no request yet"),
        ({"replicas": []}, "No replica is running"),
        ({"replicas": [], "pending": Pending(starting=2, age_s=9)}, "2 replica(s) have been start"),
        ({"router_s": 4, "pending": Pending(starting=1)}, "raise min_replicas"),
        ({"pending": Pending(starting=1)}, "None"),
        ({"pending": Pending(unschedulable=1, lacking={"GPU": 1})}, "a node with 1 GPU free"),
        ({"router_s": 4, "pending": Pending(updating=1)}, "It is being updated"),
        ({"waiting": waiting(9, longest_s=30)}, "Add replicas"),
        ({"traffic": [traffic(model=0.2, abandoned=50)]}, "50% of its callers leave"),
        ({"p99_ms": 100}, "100 ms is missed. Requests wait little, and spend 200 ms in the model"),
        ({"router_s": 4, "load": load(0.3), "p99_ms": 300}, "in bursts. Add replicas"),
        ({"replicas": [Process("replica c", problem="gave no answer")]}, "Look at replica c"),
    ],
)
def test_advice(facts, advice):
    result = report(**facts)
    assert advice in result["deployments"][0]["advice"]
    assert advice in " ".join(table.render(result).split())
    assert SOMETHING_TO_DO.search(result["applications"][0]["bottleneck"]["advice"])


@pytest.mark.parametrize(
    ("facts", "met"),
    [
        ({}, True),
        ({"router_s": 0.2}, False),
        ({"waiting": waiting(1, longest_s=0.4)}, False),
        ({"traffic": [traffic(model=0.2, abandoned=2)]}, False),
        ({"waiting": waiting(dropped=2)}, False),
        ({"traffic": [], "waiting": waiting(dropped=2)}, False),
        ({"traffic": [traffic(model=9) | {"age_s": 60}]}, None),
    ],
)
def test_a_target_counts_those_that_fail_give_up_or_still_wait(facts, met):
    result = report(p99_ms=300, **facts)
    (app,) = result["applications"]
    assert app["target"]["met"] is met
    assert ("it meets its target" in app["bottleneck"]["advice"]) == bool(met)
    assert ("MISSED" in table.render(result)) == (met is False)


def test_a_blocked_loop_counts_as_waiting_but_for_the_requests_own_share():
    row = traffic(code=0.6, batch_queue=0.5, model=0.5, stalled_s=1.52, blocking_s=0.2)
    parts = report(traffic=[row])["deployments"][0]["time_ms"]
    assert (parts["replica"], parts["code"], sum(parts.values())) == (1320, 230, 1600)


def test_an_app_that_fails_needs_an_unknown_number_of_replicas():
    result = report(traffic=[traffic(failed=100, code=0.001)], load=load(0))
    assert result["deployments"][0]["load"]["replicas_needed"] is None
    assert "replica(s) needed" not in table.render(result)


@pytest.mark.parametrize(
    ("front", "middle", "back", "bottleneck"),
    [
        (
            {"router": 5, "downstream": 1},
            {"downstream": 1},
            {"router": 0.9, "code": 0.1},
            "back code",
        ),
        ({"router": 5, "downstream": 1}, {"downstream": 1}, {"code": 1}, "front limit"),
        ({"downstream": 1}, {"code": 0.9, "downstream": 0.1}, {"code": 0.1}, "middle code"),
        ({"failed": 50, "code": 1}, {"failed": 50}, {"code": 0.1}, "middle errors"),
        (None, None, None, "None None"),
    ],
)
def test_one_bottleneck_is_named_for_a_graph(front, middle, back, bottleneck):
    def stage(name, figures, *calls):
        seen = {**ACTIVE, "calls": calls, "stats": [traffic(**figures)] if figures else []}
        return Deployment("app", name, True, False, 8, "code", False, [Process("replica a", seen)])

    stages = [stage("front", front, "middle"), stage("middle", middle, "back"), stage("back", back)]
    result = diagnose(Cluster(Process("c", ACTIVE), [], stages, [Application("app", "RUNNING")]))
    assert "{deployment} {cause}".format(**result["applications"][0]["bottleneck"]) == bottleneck
    assert ("the doctor cannot tell" in table.render(result)) == (front is None)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ([f"--address=127.0.0.1:{free_port()}"], "No Ray cluster answers"),
        ([f"--address=http://127.0.0.1:{free_port()}"], "Could not reach"),
        (["--address=ftp://127.0.0.1:1"], "must begin with"),
        (["--address=local"], "would start"),
    ],
    ids=["closed port", "closed dashboard", "scheme", "local"],
)
def test_without_a_cluster_it_says_so(flags, says):
    command = [program("serve-ext"), "doctor", "--format=json", *flags]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.returncode == 2
    assert says in json.loads(process.stdout)["problems"][0]


def test_a_head_without_the_package_gives_the_shells_words(mocker, capsys):
    client = mocker.patch("serve_ext._ray.commands.job.JobSubmissionClient").return_value
    client.get_job_logs.return_value = (
        "sh: 1: serve-ext: not found\nRunning entrypoint for job 1: serve-ext doctor\n"
    )
    assert main(["doctor", "--address", "http://127.0.0.1:1"]) == 2
    assert "serve-ext: not found. Install serve_ext there" in capsys.readouterr().out
