"""What `compare` and `tune` do alike: how they start, how they end, and how they draw."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any, NamedTuple

from serve_ext._load import environment, sample, target
from serve_ext._terminal import (
    FAULTS,
    FINE,
    INCOMPLETE,
    INTERRUPTED,
    CannotRun,
    interruptible,
    say,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Result(NamedTuple):
    """A command's answer, in each of its forms."""

    is_fine: bool
    data: dict[str, Any]
    text: str
    draw: Callable[["Figure"], None]


Work = Callable[[argparse.Namespace, target.Target, sample.Sample], Result]


def run(arguments: argparse.Namespace, work: Work, without_a_result: dict[str, Any]) -> int:
    """`work` may import Ray, which reads its settings when it is imported. No earlier step may."""
    is_json = arguments.format == "json"
    try:
        with interruptible(), redirect_stdout(sys.stderr):
            result = _start(arguments, work)
    except CannotRun as error:
        say(str(error))
        if is_json:
            print(json.dumps({**without_a_result, "problem": str(error)}, indent=2))
        return INCOMPLETE
    except KeyboardInterrupt:
        say("Interrupted. Nothing is left running.")
        return INTERRUPTED
    print(json.dumps(result.data, indent=2) if is_json else result.text.rstrip())
    if arguments.plot and not _plot(result, arguments.plot):
        return INCOMPLETE
    return FINE if result.is_fine else FAULTS


def _start(arguments: argparse.Namespace, work: Work) -> Result:
    app = target.read(arguments.app, arguments.route)
    if arguments.plot:
        _check_the_plot(arguments.plot)
    with sample.read(arguments, app, say) as requests:
        if not arguments.address:
            environment.isolate()
        say(f"Read {requests.count} request(s).")
        say(f"Starting the app on {arguments.address or 'a cluster of its own'}.")
        return work(arguments, app, requests)


def _plot(result: Result, path: str) -> bool:
    from matplotlib.figure import Figure

    result.draw(figure := Figure(figsize=(8, 4), layout="constrained"))
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        say(f"Cannot write {path}: {error.strerror}. Give --plot another path.")
        return False
    return True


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
