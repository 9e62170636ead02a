"""The cluster that an app is tried on, and the app's copy there, which has a name of its own."""

import logging
import math
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil
import ray
from pydantic import ValidationError
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve import context
from ray.serve.schema import ServeApplicationSchema

from serve_ext._doctor.diagnosis import diagnose
from serve_ext._hooks import Mismatch
from serve_ext._ray import targets
from serve_ext._ray.commands import connection, gather
from serve_ext._ray.commands.deployer import Deployer, Written
from serve_ext._ray.commands.own_cluster import own_cluster
from serve_ext._terminal import CannotRun, OutOfTime, uninterrupted

ANSWER_S, _START_S, _POLL_S = 30.0, 900.0, 0.2


@contextmanager
def cluster_for(application: dict[str, Any], address: str | None) -> Iterator[None]:
    """Join the cluster at this address, or else start one."""
    try:
        for target in (*targets.DOCTOR, *targets.BUILDER, *targets.RIG):
            target.resolve()
        ServeApplicationSchema.model_validate(application)
    except Mismatch as error:
        raise CannotRun(
            f"Cannot try an app on Ray {ray.__version__}: it {error}. Upgrade serve_ext."
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise CannotRun(f"Ray rejects the app's {where}: {first['msg']}. Correct it.") from None
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with _given_cluster(address) if address else own_cluster():
        yield


@contextmanager
def _given_cluster(address: str) -> Iterator[None]:
    if connection.is_url(address := connection.find(address, ANSWER_S)):
        raise CannotRun(
            "The load must come from a node of the cluster. Run this on the head, and give "
            "--address its HOST:PORT."
        )
    with connection.joined(address, ANSWER_S, has_java_path=False):
        if context._get_global_client(raise_if_no_controller_running=False):
            yield
            return
        serve.start()
        client = context._get_global_client()
        try:
            yield
        finally:
            with uninterrupted():
                if not serve.status().applications:
                    client.shutdown()


class Rig:
    """One app, which can be deployed again and again, and looked into."""

    def __init__(self, is_local: bool, purpose: str, until: float = math.inf) -> None:
        """Nothing here waits beyond `until`, on the monotonic clock."""
        self.is_local, self.imports_plugin, self._until = is_local, False, until
        self.deployments: dict[str, Written] = {}
        self._name = f"serve-ext-{purpose}-{secrets.token_hex(4)}"
        self._client = context._get_global_client()
        self._deployer: Any = None
        self._replicas: dict[str, list[Any]] = {}

    @contextmanager
    def built(self, application: dict[str, Any], app_dir: str) -> Iterator[None]:
        app_dir = os.path.abspath(app_dir)
        environment = dict(application.get("runtime_env") or {})
        variables = dict(environment.get("env_vars") or {})
        paths = app_dir, variables.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        environment["env_vars"] = {**variables, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        actor: Any = ray.remote(num_cpus=0, runtime_env=environment)(Deployer)
        self._deployer = actor.remote()
        try:
            self._build(application, app_dir)
            yield
        finally:
            if not self.is_local:
                with uninterrupted():
                    # First, so that no deploy can follow the removal.
                    ray.kill(self._deployer)
                    serve.delete(self._name)

    def _build(self, application: dict[str, Any], app_dir: str) -> None:
        try:
            built = self._deployer.build.remote(application, app_dir, self._name)
            self.deployments, self.imports_plugin = self._in_time(built)
        except RayError as error:
            raise CannotRun(
                f"Could not build {application['import_path']}: {_cause(error)}. "
                "Run this where the app's imports work, or pass --app-dir."
            ) from None

    def _require_room(self, counts: Mapping[str, int]) -> None:
        if self.room_for(counts) < 1:
            needs = (f"{counts[n]} of {n} {each.resources}" for n, each in self.deployments.items())
            raise CannotRun(
                f"There is no room for the replicas: {', '.join(needs)}. Run this where there is."
            )

    def _deploy(self, asked: Any) -> None:
        try:
            self._in_time(asked)
        except RayError as error:
            raise CannotRun(f"Could not deploy the app: {_cause(error)}.") from None

    def _in_time(self, asked: Any) -> Any:
        within_s = max(0.0, min(_START_S, self._until - time.monotonic()))
        if not ray.wait([asked], timeout=within_s)[0]:
            raise self._too_slow()
        return ray.get(asked)

    def _too_slow(self) -> CannotRun:
        if time.monotonic() >= self._until:
            return OutOfTime("The time ran out while the app was starting. Allow more --minutes.")
        return CannotRun(f"The app did not start within {_START_S:g} s. Try it with `serve run`.")

    def _wait_for(self, counts: Mapping[str, int] | None) -> None:
        """Until the app runs, and has so many replicas if that is given."""
        deadline = min(self._until, time.monotonic() + _START_S)
        while not (self._is_running() and counts in (None, self._find_replicas())):
            if time.monotonic() > deadline:
                raise self._too_slow()
            time.sleep(_POLL_S)
        self._client.wait_for_proxies_serving()

    def _is_running(self) -> bool:
        status = serve.status().applications[self._name]
        if status.status == "DEPLOY_FAILED":
            said = [each.message for each in status.deployments.values() if each.message]
            why = " ".join(text.strip().splitlines()[-1] for text in said or [status.message])
            raise CannotRun(f"The app did not start: {why}")
        return bool(status.status == "RUNNING")

    def _find_replicas(self) -> dict[str, int]:
        running = ray.get(self._client._controller._all_running_replicas.remote())
        self._replicas = {
            key.name: [info.get_actor_handle() for info in infos]
            for key, infos in running.items()
            if key.app_name == self._name and key.name in self.deployments
        }
        return {name: len(each) for name, each in self._replicas.items()}

    def room_for(self, counts: Mapping[str, int]) -> float:
        """The share of so many replicas that the cluster, and this machine's memory, can hold."""
        free, needed = defaultdict(float, ray.available_resources()), defaultdict[str, float](float)
        for name, count in counts.items():
            running, resources = self._replicas.get(name, []), self.deployments[name].resources
            if self.is_local and running:
                resident = self._inside(running[:1], lambda _: psutil.Process().memory_info().rss)
                resources = {**resources, "memory": resident[0] or 0}
            for resource, amount in resources.items():
                needed[resource] += count * amount
                free[resource] += len(running) * amount
        return min(
            (free[key] / amount for key, amount in needed.items() if amount), default=math.inf
        )

    def diagnosis(self) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
        """The doctor's report on each deployment, and the bottleneck that it names."""
        report = diagnose(gather.look(ANSWER_S, only=self._name))
        (app,) = report["applications"]
        return {each["name"]: each for each in report["deployments"]}, app["bottleneck"]

    def _proxies(self) -> dict[Any, Any]:
        return dict(ray.get(self._client._controller.get_proxies.remote()))

    def _inside(self, actors: list[Any], function: Callable[..., Any], *args: Any) -> list[Any]:
        """None for an actor that has died, as a batch that is too large can make it."""
        answers = []
        for asked in [actor.__ray_call__.remote(function, *args) for actor in actors]:
            try:
                answers.append(ray.get(asked, timeout=ANSWER_S))
            except RayTaskError as error:
                raise CannotRun(
                    f"Cannot measure inside a replica: {_cause(error)}. Install this release of "
                    "serve_ext on every node, and unset SERVE_EXT_DISABLE."
                ) from None
            except RayError:
                answers.append(None)
        return answers


def _cause(error: Exception) -> str:
    if isinstance(error, RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}".rstrip(".")
    return str(error).strip().splitlines()[-1].rstrip(".")
