"""`serve-ext tune`: checks what it was given, runs the search, and prints the answer."""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout

from serve_ext._terminal import (
    FAULTS,
    FINE,
    INCOMPLETE,
    INTERRUPTED,
    CannotRun,
    printable,
)
from serve_ext._tune import environment, inputs


def run(arguments: argparse.Namespace) -> int:
    try:
        return _run(arguments)
    except CannotRun as error:
        _say(str(error))
        if arguments.format == "json":
            print(json.dumps({"met": False, "problem": str(error), "deployments": []}, indent=2))
        return INCOMPLETE
    except KeyboardInterrupt:
        _say("Interrupted. Nothing is left running.")
        return INTERRUPTED


def _run(arguments: argparse.Namespace) -> int:
    bodies = inputs.bodies(arguments.requests)
    target, within_s = inputs.target(arguments.app, arguments.route), arguments.p99_ms / 1000
    if arguments.plot:
        _check_the_plot(arguments.plot)
    if not arguments.address:
        environment.isolate()
    # Only now, as Ray reads those settings when it is imported.
    from serve_ext._ray.commands.rig import rig_for
    from serve_ext._tune import report
    from serve_ext._tune.bench import Bench
    from serve_ext._tune.load import Sender
    from serve_ext._tune.search import Search

    _say(f"Starting the app on {arguments.address or 'a cluster of its own'}.")
    with (
        redirect_stdout(sys.stderr),
        rig_for(target.application, arguments.app_dir, arguments.address) as rig,
    ):
        bench = Bench(rig, Sender(rig.url + target.path, bodies))
        search = Search(bench, arguments.rate, within_s, _say, draws_curves=bool(arguments.plot))
        outcome = search.run()
    if not rig.imports_plugin:
        outcome.notes += ["Add `import serve_ext` to the app. These settings need it."]
    answer = report.describe(outcome, target, rig.deployments)
    is_json = arguments.format == "json"
    print(json.dumps(answer, indent=2) if is_json else report.render(answer, within_s).rstrip())
    if arguments.plot:
        try:
            report.plot(answer, within_s, arguments.plot)
        except OSError as error:
            _say(f"Cannot write {arguments.plot}: {error.strerror}. Give --plot another path.")
            return INCOMPLETE
    return FINE if answer["met"] else FAULTS


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _check_the_plot(path: str) -> None:
    """Fail now if the plot could not be written, and not after minutes of work."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise CannotRun('--plot needs matplotlib. Install "serve-ext[plot]".') from None
    if os.path.splitext(path)[1][1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise CannotRun(f"Cannot draw {path}. End its name with .png, .svg or .pdf.")
    if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise CannotRun(f"Cannot write {path}. Name a file in a folder that you may write to.")
