"""Pickles an app that uses each public name, as the release that runs this script would store it.

    PYTHONPATH=<that release> python tests/data/store.py tests/data/stored_by_<commit>.pickle

The files that it has made stand for checkpoints that users hold, and are never made again.
"""

import pickle
import re
import sys
from pathlib import Path

import ray
from ray import cloudpickle, serve

import serve_ext

HAS_PLAIN_HANDLERS = hasattr(serve_ext, "map")
OPTIONS = {
    "deadline": {"initial_s": 0.2, "multiplier": 3, "max_s": 5, "adaptive": False},
    "batching": {"auto_limit": True, "on_conflict": "error", "adaptive": True},
}
if HAS_PLAIN_HANDLERS:
    OPTIONS["transport"] = {"bundle": True}
    OPTIONS["admission"] = {"timeout_s": 30, "shed": True, "priority_header": "any"}
    OPTIONS["autoscaling"] = {"target_utilization": 0.6}


class Model:
    names = {name: getattr(serve_ext, name) for name in serve_ext.__all__}  # noqa: RUF012
    statuses = serve_ext.status()

    @serve_ext.batch(max_batch_size=4, length_fn=abs, isolate_errors=True)
    async def invert(self, numbers):
        return [1 / number if number else ZeroDivisionError() for number in numbers]

    @serve_ext.batch(isolate_errors=True)
    async def stream(self, items):
        yield items

    if HAS_PLAIN_HANDLERS:
        for_extensions = {
            name: getattr(serve_ext.extension, name) for name in serve_ext.extension.__all__
        }

        @serve_ext.batch(max_batch_size=4, key_fn=lambda number: 1 / number > 0, overlap=True)
        def neighbours(self, numbers):
            return [sorted(numbers)] * len(numbers)

        @serve_ext.batch(max_batch_size=2, key_fn=bool)
        def count(self, numbers):
            yield numbers
            yield [number + 1 for number in numbers]


if __name__ == "__main__":
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 3, "stray": 1}
    deployment = serve.deployment(Model).options(autoscaling_config=scaling)
    app = serve._private.build_app.build_app(
        serve_ext.options(**OPTIONS)(deployment).bind(), name="a"
    )
    (built,) = app.deployments
    config = built._deployment_config
    stored = {
        "made with": (sys.version_info[:2], ray.__version__),
        "options": OPTIONS,
        "marks": cloudpickle.dumps(config.user_configured_option_names),
        "router kwargs": config.to_proto().request_router_config.request_router_kwargs,
        "dropped": cloudpickle.dumps(
            config.autoscaling_config.__pydantic_private__["_serve_ext_dropped"]
        ),
        "class": built._replica_config.serialized_deployment_def,
    }
    # Pickled code names its file. The folders are blanked, with no change of length.
    folders = rb"(/[\w.-]+){2,}/(?=\w+\.py)"
    data = re.sub(folders, lambda found: b"/" * len(found[0]), pickle.dumps(stored, protocol=4))
    Path(sys.argv[1]).write_bytes(data)
