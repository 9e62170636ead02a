"""The `serve-ext` command. Each subcommand imports only what it needs, to start quickly."""

import argparse
import io
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from serve_ext._check.formats import FORMATS
from serve_ext._core.finding import SEVERITIES
from serve_ext._terminal import FAULTS, FINE, INCOMPLETE, CannotRun


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return int(arguments.run(arguments))


def _check(arguments: argparse.Namespace) -> int:
    from serve_ext._check import command

    return command.run(arguments)


def _schema(_: argparse.Namespace) -> int:
    from serve_ext._ray.commands import json_schema

    print(json.dumps(json_schema.build(), indent=2))
    return FINE


class _Version(argparse.Action):
    """Looks the version up only when it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"serve-ext {version('serve-ext')} (Ray {version('ray')})")
        parser.exit()


def _doctor(arguments: argparse.Namespace) -> int:
    from serve_ext._doctor import table
    from serve_ext._doctor.diagnosis import diagnose
    from serve_ext._ray.commands import connection, gather, job

    try:
        address = connection.find(arguments.address, arguments.timeout)
        if connection.is_url(address):
            report = job.report(address, arguments.timeout)
        else:
            report = diagnose(gather.gather(address, arguments.timeout))
        code = FAULTS if report["problems"] else FINE
    except CannotRun as error:
        report, code = {"deployments": [], "problems": [str(error)], "applications": []}, INCOMPLETE
    is_json = arguments.format == "json"
    sys.stdout.write(json.dumps(report, indent=2) + "\n" if is_json else table.render(report))
    return code


def _tune(arguments: argparse.Namespace) -> int:
    from serve_ext._tune import command

    return command.run(arguments)


def _codes(text: str) -> list[str]:
    codes = text.replace(",", " ").split()
    for code in codes:
        if code not in SEVERITIES:
            raise argparse.ArgumentTypeError(f"{code!r} is no code. Use: {', '.join(SEVERITIES)}")
    return codes


def _number_of(unit: str, most: int) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if 0 < float(text) <= most:
                return float(text)
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of {unit}, above 0 up to {most}"
        )

    return parse


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: each would become a promise that a later flag could break.
    parser = argparse.ArgumentParser(prog="serve-ext", allow_abbrev=False)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    check = commands.add_parser(
        "check",
        allow_abbrev=False,
        help="find settings that Ray ignores or rejects",
        epilog="Exits with 0 if there are no errors, 1 if there are, 2 if a PATH went unchecked.",
    )
    check.set_defaults(run=_check)
    add = check.add_argument
    add("paths", nargs="+", metavar="PATH", help="a file, a folder, module:app, or - for stdin")
    add("--format", choices=list(FORMATS), default="text")
    add("--strict", action="store_true", help="exit with 1 on warnings too")
    add(
        "--ignore",
        type=_codes,
        action="extend",
        default=[],
        metavar="CODES",
        help="comma-separated",
    )
    add("--import", dest="build", action="store_true", help="also build the apps that configs name")
    add("--app-dir", metavar="DIR", help="where the code is, to check configs together with it")
    add("--skip-unrelated", action="store_true", help="pass over files that never mention Serve")
    add("--python", action="store_true", help="let the Python files in folders fail the run")
    add = check.add_mutually_exclusive_group().add_argument
    add("--fix", action="store_const", const="write", help="move and rename stray keys in YAML")
    add("--diff", dest="fix", action="store_const", const="diff", help="show what --fix would do")

    schema = commands.add_parser(
        "schema", help="print a JSON Schema of Serve's config, for editors"
    )
    schema.set_defaults(run=_schema)

    doctor = commands.add_parser(
        "doctor",
        allow_abbrev=False,
        help="say what limits each deployment of a running cluster",
        epilog="Exits with 0 for a full report, 1 for a partial one, 2 if Serve is out of reach.",
    )
    doctor.set_defaults(run=_doctor)
    add = doctor.add_argument
    add("--address", help="HOST:PORT or dashboard URL (default: RAY_ADDRESS, or the local cluster)")
    add("--format", choices=["text", "json"], default="text")
    seconds = _number_of("seconds", 3600)
    add("--timeout", type=seconds, default=5.0, metavar="SECONDS", help="to wait for each answer")

    tune = commands.add_parser(
        "tune",
        allow_abbrev=False,
        help="find the settings and the replicas that meet a target",
        epilog="Exits with 0 if the target is met, 1 if it is not, 2 if nothing could be tried.",
    )
    tune.set_defaults(run=_tune)
    add = tune.add_argument
    add("app", metavar="APP", help="module:app, or a Serve config")
    add("--requests", required=True, metavar="FILE", help="one JSON body on each line")
    milliseconds, rate = _number_of("milliseconds", 60_000), _number_of("requests a second", 10**6)
    add("--p99-ms", required=True, type=milliseconds, metavar="MS", help="for 99%% of requests")
    add("--rate", required=True, type=rate, help="the requests a second to serve")
    add("--route", metavar="PATH", help="where to post the bodies (default: the app's route)")
    add("--app-dir", default=".", metavar="DIR", help="where the code is")
    add("--address", help="HOST:PORT of a cluster to use (default: start one)")
    add("--plot", metavar="FILE", help="draw latency against load")
    add("--format", choices=["text", "json"], default="text")
    return parser
