"""`serve-ext compare`: runs both sides, and gives the report."""

import argparse
import math
from functools import partial

from serve_ext._load import command
from serve_ext._load.sample import Sample
from serve_ext._load.sender import Sender
from serve_ext._load.target import Target
from serve_ext._terminal import say


def run(arguments: argparse.Namespace) -> int:
    return command.run(arguments, _compare, dict.fromkeys(("stock", "serve_ext", "answers_differ")))


def _compare(arguments: argparse.Namespace, target: Target, sample: Sample) -> command.Result:
    from serve_ext._compare import report
    from serve_ext._compare.comparison import Comparison
    from serve_ext._compare.runs import Load
    from serve_ext._ray.commands.comparing_rig import ComparingRig
    from serve_ext._ray.commands.rig import cluster_for

    clients = arguments.clients and math.ceil(arguments.clients)
    load = Load(arguments.rate, clients, arguments.seconds)
    with cluster_for(target.application, None):
        rig = ComparingRig(target.prefix)
        with rig.built(target.application, arguments.app_dir):
            sender = Sender(rig.url, sample.over_and_over, lambda *_: None, arguments.first_chunk)
            comparison = Comparison(rig, sender, load, arguments.tolerance, say)
            comparison.run(arguments.consent)
    data = report.describe(comparison, arguments.first_chunk)
    return command.Result(
        report.is_fine(data), data, report.render(data), partial(report.draw, data)
    )
