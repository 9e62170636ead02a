"""`serve-ext tune`: runs the search, and gives the answer."""

import argparse
import time
from functools import partial

from serve_ext._load import command
from serve_ext._load.client import Answer
from serve_ext._load.sample import Sample
from serve_ext._load.sender import Sender
from serve_ext._load.target import Target
from serve_ext._terminal import CannotRun, say

# Left for removing the app and ending the cluster.
_ENDING_S = 5.0


def run(arguments: argparse.Namespace) -> int:
    until = time.monotonic() + 60 * arguments.minutes - _ENDING_S
    return command.run(arguments, partial(_tune, until), {"met": False, "deployments": []})


def _tune(
    until: float, arguments: argparse.Namespace, target: Target, sample: Sample
) -> command.Result:
    from serve_ext._ray.commands.rig import cluster_for
    from serve_ext._ray.commands.tuning_rig import TuningRig
    from serve_ext._tune import report
    from serve_ext._tune.bench import Bench
    from serve_ext._tune.search import Search

    within_s = arguments.p99_ms / 1000
    with cluster_for(target.application, arguments.address):
        rig = TuningRig(not arguments.address, until)
        with rig.built(target.application, arguments.app_dir):
            sender = Sender(rig.url, sample.over_and_over, stop_if_rejected, arguments.first_chunk)
            bench = Bench(rig, sender, until)
            outcome = Search(bench, arguments.rate, within_s, say, bool(arguments.plot)).run()
    if not rig.imports_plugin:
        outcome.notes += ["Add `import serve_ext` to the app. These settings need it."]
    answer = report.describe(outcome, target, rig.deployments)
    return command.Result(
        answer["met"],
        answer,
        report.render(answer, within_s),
        partial(report.draw, answer, within_s),
    )


def stop_if_rejected(_: int, answer: Answer) -> None:
    if answer.is_rejection and answer.has_failed:
        raise CannotRun(f"{answer!r} Mend that request, or check --route and --method.")
