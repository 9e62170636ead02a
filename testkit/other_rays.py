"""Copies of the installed Ray with one harmless edit each, as a later release might have."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ray

from serve_ext._ray import features
from serve_ext._ray.fingerprints import definition_in

INSTALLED = Path(ray.__file__).parent
_PRIVATE = "serve/_private"
_REQUEST_ROUTER = f"{_PRIVATE}/request_router/request_router.py"
# Gives the new text of each file that it changes, by the file's path in the package.
Edit = Callable[[], dict[Path, str]]


def changed(file: str, path: str) -> Edit:
    """Adds a statement that does nothing to a function or a class."""

    def edit() -> dict[Path, str]:
        source = (INSTALLED / file).read_bytes()
        last, lines = definition_in(source, path).body[-1], source.decode().split("\n")
        lines.insert(last.end_lineno, " " * last.col_offset + "_is_new = True")
        return {Path(file): "\n".join(lines)}

    return edit


def replaced(pattern: str, by: str, files: str = "serve/**/*.py") -> Edit:
    def edit() -> dict[Path, str]:
        texts = {path: path.read_text() for path in INSTALLED.glob(files)}
        return {
            path.relative_to(INSTALLED): re.sub(pattern, by, text)
            for path, text in texts.items()
            if re.search(pattern, text)
        }

    return edit


def renamed(name: str) -> Edit:
    return replaced(rf"\b{name}\b", f"{name}2")


def copy_of_ray(folder: Path, edit: Edit) -> str:
    """Returns a `PYTHONPATH` that has the copy. Files that stay the same are links."""
    edited = edit()
    assert edited
    ours = {parent for path in edited for parent in path.parents}
    for parent in sorted(ours):
        (folder / "ray" / parent).mkdir(parents=True)
        for entry in (INSTALLED / parent).iterdir():
            target = folder / "ray" / (path := parent / entry.name)
            if path in edited:
                target.write_text(edited[path])
            elif entry.name == "__pycache__":
                shutil.copytree(entry, target)
            elif path not in ours:
                target.symlink_to(entry)
    return os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))


class Release(NamedTuple):
    """An edit, and all that must step aside for it. The part that it is aimed at comes first."""

    edit: Edit
    off: tuple[str, ...]


_WITH_THE_ROUTERS_QUEUE = features.ROUTER_QUEUE, features.EJECTION, features.REPLAY
RELEASES = {
    "batch queue": Release(
        changed("serve/batching.py", "_BatchQueue.put"), (features.BATCH_QUEUE, features.WINDOW)
    ),
    "router queue": Release(
        changed(_REQUEST_ROUTER, "RequestRouter._fulfill_pending_requests"), _WITH_THE_ROUTERS_QUEUE
    ),
    "bundles": Release(
        changed(f"{_PRIVATE}/request_router/replica_wrapper.py", "RunningReplica.try_send_request"),
        (features.BUNDLES, features.ASSIGNMENT, features.PROXY_MESSAGES),
    ),
    "HAProxy's check": Release(renamed("_dataplane_health_check"), (features.SELF_EJECTION,)),
    "replay": Release(renamed("gRPCStreamingRequest"), (features.REPLAY,)),
    "window": Release(
        changed(f"{_PRIVATE}/replica.py", "Replica._can_accept_request"), (features.WINDOW,)
    ),
    "ejection": Release(
        replaced("get_local_object_locations", "locate", "experimental/*.py"), (features.EJECTION,)
    ),
    "probe deadline": Release(
        renamed("max_queue_len_response_deadline_s"),
        (features.PROBE_DEADLINE, *_WITH_THE_ROUTERS_QUEUE),
    ),
    "assignment": Release(
        changed(f"{_PRIVATE}/router.py", "AsyncioRouter.assign_request"),
        (features.ASSIGNMENT, features.PROXY_MESSAGES),
    ),
    "lists": Release(renamed("_queries_lock"), (features.LISTS,)),
    "proxy messages": Release(
        changed(f"{_PRIVATE}/proxy_response_generator.py", "ProxyResponseGenerator"),
        (features.PROXY_MESSAGES,),
    ),
    "replica messages": Release(
        changed(f"{_PRIVATE}/http_util.py", "MessageQueue"), (features.REPLICA_MESSAGES,)
    ),
    "disconnects": Release(
        changed(f"{_PRIVATE}/direct_ingress_http_util.py", "ASGIDIReceiveProxy"),
        (features.DISCONNECTS,),
    ),
    "log lines": Release(replaced(r"\bproxy_request\(", "proxy_request2("), (features.LOG_LINES,)),
    "signatures": Release(changed("_common/signature.py", "validate_args"), (features.SIGNATURES,)),
    "YAML": Release(
        renamed("override_deployment_info"),
        (features.YAML_LIMITS, features.WINDOW, features.YAML_WARNINGS, "autoscaling"),
    ),
    "reordered parameters": Release(
        replaced(
            r"(def setup_request_context_and_handle\(\s+self,)(\s+app_name: str,)(\s+handle: \w+,)",
            r"\1\3\2",
        ),
        ("admission",),
    ),
    "autoscaling": Release(
        changed("serve/autoscaling_policy.py", "_apply_autoscaling_config"), ("autoscaling",)
    ),
    "models": Release(
        changed("serve/multiplex.py", "_ModelMultiplexWrapper.load_model"), ("models",)
    ),
    "another number": Release(
        replaced(r'(?m)^version = ".*"', 'version = "2.99.0"', "_version.py"), ()
    ),
    "comments": Release(replaced(r"(?m)^(\s*def \w+\(self\):)$", r"\1  # New."), ()),
}
