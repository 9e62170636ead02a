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
            report = job.report(address, arguments.timeout, arguments.p99_ms)
        else:
            report = diagnose(gather.gather(address, arguments.timeout), arguments.p99_ms)
        targets = [each["target"]["met"] for each in report["applications"] if each["target"]]
        code = FAULTS if report["problems"] or False in targets else FINE
    except CannotRun as error:
        report, code = {"deployments": [], "problems": [str(error)], "applications": []}, INCOMPLETE
    is_json = arguments.format == "json"
    sys.stdout.write(json.dumps(report, indent=2) + "\n" if is_json else table.render(report))
    return code


def _tune(arguments: argparse.Namespace) -> int:
    from serve_ext._tune import command

    return command.run(arguments)


def _compare(arguments: argparse.Namespace) -> int:
    from serve_ext._compare import command

    return command.run(arguments)


def _dashboard(arguments: argparse.Namespace) -> int:
    from serve_ext._dashboard import command

    return command.run(arguments.folder, arguments.force)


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
        epilog="Exits with 0 for a full report, 1 for a partial one or a missed --p99-ms, 2 if "
        "Serve is out of reach.",
    )
    doctor.set_defaults(run=_doctor)
    add = doctor.add_argument
    add("--address", help="HOST:PORT or dashboard URL (default: RAY_ADDRESS, or the local cluster)")
    add("--format", choices=["text", "json"], default="text")
    seconds = _number_of("seconds", 3600)
    add("--timeout", type=seconds, default=5.0, metavar="SECONDS", help="to wait for each answer")
    milliseconds, rate = _number_of("milliseconds", 60_000), _number_of("requests a second", 10**6)
    add("--p99-ms", type=milliseconds, metavar="MS", help="judge each app against this target")

    compare = commands.add_parser(
        "compare",
        allow_abbrev=False,
        help="run an app with and without the plugin, and show both",
        epilog="Exits with 1 if answers differ or the plugin is worse, 2 if nothing could run.",
    )
    compare.set_defaults(run=_compare, address=None)
    _add_the_traffic(compare)
    add = compare.add_mutually_exclusive_group().add_argument
    add("--rate", type=rate, help="send so many requests a second (default: saturate the app)")
    add("--clients", type=_number_of("clients", 10_000), help="saturate it with so many")
    add = compare.add_argument
    add("--seconds", type=seconds, default=8.0, help="how long each run is measured")
    add("--tolerance", type=_number_of("parts", 1), default=1e-4, help="for floats in answers")
    add("--consent", action="store_true", help="also run with the limits that need consent")
    add("--plot", metavar="FILE", help="draw both sides' rate and latency")

    tune = commands.add_parser(
        "tune",
        allow_abbrev=False,
        help="find the settings and the replicas that meet a target",
        epilog="Exits with 0 if the target is met, 1 if it is not, 2 if nothing could be tried.",
    )
    tune.set_defaults(run=_tune)
    _add_the_traffic(tune)
    add = tune.add_argument
    add("--p99-ms", required=True, type=milliseconds, metavar="MS", help="for 99%% of requests")
    add("--rate", required=True, type=rate, help="the requests a second to serve")
    minutes = _number_of("minutes", 1440)
    add("--minutes", type=minutes, default=10.0, help="then give the best so far (default: 10)")
    add("--address", help="HOST:PORT of a cluster to use (default: start one)")
    add("--plot", metavar="FILE", help="draw latency against load")

    dashboard = commands.add_parser(
        "dashboard", allow_abbrev=False, help="write a Grafana dashboard and Prometheus alert rules"
    )
    dashboard.set_defaults(run=_dashboard)
    add = dashboard.add_argument
    add("folder", nargs="?", default=".", metavar="DIR", help="where to write them")
    add("--force", action="store_true", help="replace files that differ")
    return parser


def _add_the_traffic(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("app", metavar="APP", help="module:app, or a Serve config")
    add("--app-dir", default=".", metavar="DIR", help="where the code is")
    what = "JSON lines, a JSON array, a HAR file, or a folder of files"
    add("--requests", required=True, metavar="FILE", help=what)
    add("--requests-as", choices=["lines", "array", "har", "files"], help="how to read it")
    add("--multipart", metavar="FIELD", help="upload each file in this field of a form")
    add("--route", metavar="PATH", help="where to send them (default: the app's route)")
    add("--method", help="(default: as recorded, or POST)")
    add("--header", action="append", default=[], metavar="'NAME: VALUE'", help="may be repeated")
    add("--first-chunk", action="store_true", help="time each answer to its first chunk")
    add("--format", choices=["text", "json"], default="text")
