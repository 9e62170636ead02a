"""The environment variables under which a command starts a cluster of its own.

Ray reads many of them when it is imported, so this module imports nothing of Ray's.
"""

import os
import re
import secrets

from serve_ext._terminal import free_port

# These say how an app runs, such as in throughput mode or with which devices. Any other variable of
# Ray's may name a part of another cluster, as RAY_ADDRESS and RAY_REDIS_ADDRESS do.
_ABOUT_THE_APP = re.compile(
    r"RAY_SERVE_HAPROXY_BINARY_PATH"
    r"|RAY_SERVE_(?!.*_(ADDRESS|BASE|FILE|HOST|LOC|PATH|PORT|TARGET|URL)$).*"
    r"|RAY_(EXPERIMENTAL_NOSET|ACCEL|ENABLE_UV)_.*"
)
# Serve shares a port with whoever has it already, and would take some of that cluster's traffic.
_PORTS = ("HAPROXY_STATS", "HAPROXY_METRICS", "FALLBACK_PROXY_HTTP", "FALLBACK_PROXY_GRPC")
_REPLICA_PORTS, _HIGHEST_PORT = 1000, 65535


def isolate() -> None:
    """Make Ray, in this process and its children, know of no cluster but the one that it starts."""
    for name in list(os.environ):
        if name.startswith("RAY_") and not _ABOUT_THE_APP.fullmatch(name):
            del os.environ[name]
    os.environ.update(
        # Without this, most of Ray's functions join any cluster that they can find.
        RAY_ENABLE_AUTO_CONNECT="0",
        # Despite its name, this makes Ray bind 127.0.0.1 on Linux too.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(),
    )
    os.environ.setdefault("RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S", "0.1")
    os.environ.update({f"RAY_SERVE_{use}_PORT": str(free_port()) for use in _PORTS})
    for protocol in "HTTP", "GRPC":
        first = free_port()
        last = min(first + _REPLICA_PORTS, _HIGHEST_PORT)
        os.environ[f"RAY_SERVE_DIRECT_INGRESS_MIN_{protocol}_PORT"] = str(first)
        os.environ[f"RAY_SERVE_DIRECT_INGRESS_MAX_{protocol}_PORT"] = str(last)
