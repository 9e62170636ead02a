"""`serve-ext check`: runs the checker, and prints what it found and fixed."""

import argparse
import io
import sys
from collections import Counter

from serve_ext._check.files import Check
from serve_ext._check.formats import FORMATS
from serve_ext._core.finding import Finding
from serve_ext._terminal import FAULTS, FINE, INCOMPLETE, printable


def run(arguments: argparse.Namespace) -> int:
    if arguments.fix == "write" and "-" in arguments.paths:
        print("--fix cannot rewrite standard input. Use --diff, or name the file.", file=sys.stderr)
        return INCOMPLETE
    check = Check(
        ignore=frozenset(arguments.ignore),
        app_dir=arguments.app_dir,
        build=arguments.build,
        skip_unrelated=arguments.skip_unrelated,
        python=arguments.python,
        fix=arguments.fix,
    )
    for path in dict.fromkeys(arguments.paths):
        check.add(path)
    check.finish()
    _print(check, arguments.format)
    if check.incomplete:
        return INCOMPLETE
    counted = [each for each in check.findings if not each.is_advisory]
    counted = [each for each in counted if each.severity != "note"]
    fails = check.diffs or any(arguments.strict or each.severity == "error" for each in counted)
    return FAULTS if fails else FINE


def _print(check: Check, format_: str) -> None:
    # Standard output is left whole to a diff, or to a format that a program reads.
    if check.fix == "diff":
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(newline="")
        sys.stdout.writelines(check.diffs)
    for_people = sys.stdout if format_ == "text" and check.fix != "diff" else sys.stderr
    for finding, effect in check.fixed:
        print(
            _line(finding, f"{'would fix' if check.diffs else 'fixed'}: {effect}"), file=for_people
        )
    (sys.stderr if check.fix == "diff" else sys.stdout).write(FORMATS[format_](check.findings))
    for finding in check.findings if check.fix else ():
        if finding.severity == "error" or finding.unfixable:
            why = finding.unfixable or "only you can say what is right"
            print(_line(finding, f"not fixed, as {why}."), file=for_people)

    notes = [f"{name}: no Serve config was found in it." for name in check.unrelated]
    if any(each.is_advisory and each.severity != "note" for each in check.findings):
        notes.append("Python files that were not named cannot fail the run. --python lets them.")
    counts = Counter(each.severity for each in check.findings)
    noted = f", {counts['note']} note(s)" if counts["note"] else ""
    fixed = (
        f" {len(check.fixed)} {'to fix' if check.fix == 'diff' else 'fixed'}." if check.fix else ""
    )
    notes.append(
        f"Checked {check.configs} Serve config(s): {counts['error']} error(s), "
        f"{counts['warning']} warning(s){noted}.{fixed}"
    )
    print(*map(printable, notes), sep="\n", file=sys.stderr)


def _line(finding: Finding, text: str) -> str:
    return printable(f"{finding.file}:{finding.line}:{finding.column}: {text}")
