"""What Serve itself records of requests: its access logs and its counters."""

import re
from collections import Counter, defaultdict
from pathlib import Path

_LINE = re.compile(r" (\S+) -- (?:\S+ )??(CALL|POST|GET|grpc) (\S+) (\S+) [\d.]+ms")


def access_lines(logs: Path, app: str) -> dict[str, list[list[str]]]:
    """By request id: who logged it, its method, its route and its status."""
    found = defaultdict(list)
    for path in (*logs.glob(f"replica_{app}_*.log"), *logs.glob("proxy_*.log")):
        who = "proxy" if path.name.startswith("proxy") else path.name.split("_")[2]
        for request, method, route, status in _LINE.findall(path.read_text(errors="replace")):
            if who != "proxy" or request.startswith(app):
                found[request].append([who, method, route.replace(app, "app"), status])
    return found


def unlogged_counts(metrics: str, logs: Path, app: str) -> dict[str, float]:
    """What the counters say, less what the logs say. The two apps get unequal numbers of calls."""

    def counted(name: str, *tags: str) -> float:
        series = re.findall(rf"^ray_serve_{name}_total{{(.*)}} (.*)", metrics, re.MULTILINE)
        wanted = (f'application="{app}"', *tags)
        return sum(float(value) for given, value in series if all(tag in given for tag in wanted))

    logged = Counter(line[0] for lines in access_lines(logs, app).values() for line in lines)
    return {
        name: sum(
            counted(f"deployment_{kind}_counter", f'deployment="{name}"')
            for kind in ("request", "error")
        )
        - logged[name]
        for name in ("Front", "Model")
    }
