"""`python -m benchmarks [GROUP ...]`: each case beside stock Ray, as a Markdown table."""

import argparse
import sys

from benchmarks import (
    any_model,
    autoscaling,
    batching,
    broken_replica,
    chat,
    checker,
    compiled,
    costs,
    gathered,
    models,
    overload,
    queue_cost,
    router_scale,
    routing,
    sweep,
    tenants,
    transport,
    tune,
    window,
)
from benchmarks.report import HEADER
from serve_ext._log import FAULT
from testkit.cluster import local_cluster

GROUPS = {
    group.__name__: group
    for group in (
        batching.fill,
        batching.consent,
        batching.three_replicas,
        batching.waiting,
        batching.token_loop,
        batching.padding,
        batching.padding_seeds,
        batching.real_model,
        any_model.blocking,
        any_model.lists,
        compiled.compiled,
        chat.chat,
        window.window,
        sweep.sweep,
        costs.costs,
        gathered.gathered,
        gathered.lone_item,
        transport.lone_costs,
        models.models,
        overload.overload,
        overload.below_capacity,
        overload.priorities,
        overload.goodput_chart,
        tenants.tenants,
        autoscaling.scaling_steps,
        autoscaling.scaling_day,
        autoscaling.scaling_fleets,
        queue_cost.queue_cost,
        queue_cost.token_cost,
        queue_cost.many_keys,
        routing.saturation,
        routing.slow_probes,
        routing.frozen_replica,
        broken_replica.broken_replica,
        broken_replica.killed_replica,
        broken_replica.sound_day,
        routing.storms,
        routing.overhead,
        router_scale.router_scale,
        tune.tuned_rate,
        tune.tuned_fleet,
        checker.checker,
        checker.checker_start,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    names = parser.parse_args().groups or list(GROUPS)
    if unknown := set(names) - set(GROUPS):
        parser.error(f"no group is called {min(unknown)}. Use: {', '.join(GROUPS)}")
    missed = 0
    with local_cluster() as cluster:
        print(HEADER)
        for name in names:
            for row in GROUPS[name](cluster):
                print(row, flush=True)
                missed += not row.met
        # After a fault, a part of the plugin steps aside, so the figures would not be its own.
        for log in (cluster.logs / "serve").glob("*.log"):
            if FAULT in (text := log.read_text(errors="replace")):
                print(f"{log.name}: {text[text.index(FAULT) :][:2000]}", file=sys.stderr)
                missed += 1
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
