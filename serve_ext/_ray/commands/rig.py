"""The cluster that an app is tuned on, and the app's copy there, which has a name of its own."""

import logging
import math
import os
import secrets
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import ray
from pydantic import ValidationError
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve import context
from ray.serve.schema import ServeApplicationSchema

from serve_ext._core.settings import FunctionSettings
from serve_ext._doctor.diagnosis import diagnose
from serve_ext._hooks import Mismatch
from serve_ext._ray import targets
from serve_ext._ray.commands import connection, gather, probe
from serve_ext._ray.commands.deployer import Deployer, Written
from serve_ext._ray.commands.own_cluster import own_cluster
from serve_ext._terminal import CannotRun

_ANSWER_S, _START_S, _POLL_S = 30.0, 900.0, 0.2
Settings = Mapping[str, tuple[int, int]]


@contextmanager
def rig_for(application: dict[str, Any], app_dir: str, address: str | None) -> Iterator["Rig"]:
    try:
        for target in (*targets.DOCTOR, *targets.BUILDER, *targets.TUNER):
            target.resolve()
        ServeApplicationSchema.model_validate(application)
    except Mismatch as error:
        raise CannotRun(
            f"Cannot tune on Ray {ray.__version__}: it {error}. Upgrade serve_ext."
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise CannotRun(f"Ray rejects the app's {where}: {first['msg']}. Correct it.") from None
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with ExitStack() as undo:
        # Last to be undone. Ray sets its own handler for SIGTERM.
        for number in signal.SIGINT, signal.SIGTERM:
            undo.callback(signal.signal, number, signal.getsignal(number))
        undo.enter_context(_given_cluster(address) if address else own_cluster())
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        rig = Rig(is_local=not address)
        undo.callback(rig.remove)
        # First to be undone: a second Ctrl-C must not cut the removal short.
        undo.callback(signal.signal, signal.SIGINT, signal.SIG_IGN)
        rig.build(application, os.path.abspath(app_dir))
        yield rig


@contextmanager
def _given_cluster(address: str) -> Iterator[None]:
    if connection.is_url(address := connection.find(address, _ANSWER_S)):
        raise CannotRun(
            "The load must come from a node of the cluster. Run this on the head, and give "
            "--address its HOST:PORT."
        )
    with connection.joined(address, _ANSWER_S, has_java_path=False):
        if context._get_global_client(raise_if_no_controller_running=False):
            yield
            return
        serve.start()
        client = context._get_global_client()
        try:
            yield
        finally:
            if not serve.status().applications:
                client.shutdown()


class Rig:
    """One app, which can be deployed again and again, and looked into."""

    def __init__(self, is_local: bool) -> None:
        self.is_local, self.imports_plugin = is_local, False
        self.deployments: dict[str, Written] = {}
        self._name, self._client = (
            f"serve-ext-tune-{secrets.token_hex(4)}",
            context._get_global_client(),
        )
        self.url = f"{self._client.root_url}/{self._name}"
        self._deployer: Any = None
        self._settings: Settings | None = {}
        self._replicas: dict[str, list[Any]] = {}
        self._marks: dict[str, list[probe.Mark]] = {}
        self._proxies_s: dict[Any, float] = {}

    def build(self, application: dict[str, Any], app_dir: str) -> None:
        environment = dict(application.get("runtime_env") or {})
        variables = dict(environment.get("env_vars") or {})
        paths = app_dir, variables.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        environment["env_vars"] = {**variables, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        actor: Any = ray.remote(num_cpus=0, runtime_env=environment)(Deployer)
        self._deployer = actor.remote()
        try:
            built = self._deployer.build.remote(application, app_dir, self._name)
            self.deployments, self.imports_plugin = ray.get(built)
        except RayError as error:
            raise CannotRun(
                f"Could not build {application['import_path']}: {_cause(error)}. "
                "Run this where the app's imports work, or pass --app-dir."
            ) from None
        if self.room_for(dict.fromkeys(self.deployments, 1)) < 1:
            needs = ", ".join(f"{name} {each.resources}" for name, each in self.deployments.items())
            raise CannotRun(
                f"There is no room for one replica of each: {needs}. Tune where there is."
            )

    def remove(self) -> None:
        if self._deployer and not self.is_local:
            # First, so that no deploy can follow the removal.
            ray.kill(self._deployer)
            serve.delete(self._name)

    def deploy(self, settings: Settings | None) -> bool:
        """Replicas and limit by deployment, or None for stock Ray. True if any replica is new."""
        if settings != self._settings:
            try:
                ray.get(self._deployer.deploy.remote(settings))
            except RayError as error:
                raise CannotRun(f"Could not deploy the app: {_cause(error)}.") from None
        wanted = {name: (settings or {}).get(name, (1, 0))[0] for name in self.deployments}
        before, self._settings, deadline = self._replicas, settings, time.monotonic() + _START_S
        while not self._is_running(wanted):
            if time.monotonic() > deadline:
                raise CannotRun(f"The app did not start within {_START_S:g} s. See its log.")
            time.sleep(_POLL_S)
        self._client.wait_for_proxies_serving()
        return any(
            each not in before.get(n, ()) for n, its in self._replicas.items() for each in its
        )

    def _is_running(self, wanted: Mapping[str, int]) -> bool:
        status = serve.status().applications[self._name]
        if status.status == "DEPLOY_FAILED":
            said = [each.message for each in status.deployments.values() if each.message]
            why = " ".join(text.strip().splitlines()[-1] for text in said or [status.message])
            raise CannotRun(f"The app did not start: {why}")
        running = ray.get(self._client._controller._all_running_replicas.remote())
        self._replicas = {
            key.name: [info.get_actor_handle() for info in infos]
            for key, infos in running.items()
            if key.app_name == self._name and key.name in wanted
        }
        counts = {name: len(each) for name, each in self._replicas.items()}
        return bool(status.status == "RUNNING" and counts == wanted)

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

    def set_functions(self, functions: Mapping[str, Mapping[str, FunctionSettings]]) -> None:
        for name, settings in functions.items():
            self._inside(self._replicas[name], probe.set_functions, settings)

    def begin(self) -> None:
        """What follows is measured from now."""
        replicas = self._replicas if self._settings else {}
        self._marks = {name: self._inside(its, probe.mark) for name, its in replicas.items()}
        self._proxies_s = self._proxies_cpu_s()

    def figures(self) -> tuple[dict[str, probe.Figures], float]:
        """Those of each deployment's first replica, and the CPU seconds of the busiest proxy."""
        figures = {
            name: self._inside(self._replicas[name][:1], probe.since, marks[0])[0]
            or probe.Figures(0, 0, {})
            for name, marks in self._marks.items()
        }
        used_s = (s - self._proxies_s.get(node, s) for node, s in self._proxies_cpu_s().items())
        return figures, max(used_s, default=0)

    def diagnosis(self) -> tuple[dict[str, dict[str, Any]], str | None]:
        """The doctor's report on each deployment, and the one that it names as the bottleneck."""
        report = diagnose(gather.look(_ANSWER_S, only=self._name))
        (app,) = report["applications"]
        return {each["name"]: each for each in report["deployments"]}, app["bottleneck"][
            "deployment"
        ]

    def _proxies_cpu_s(self) -> dict[Any, float]:
        proxies = ray.get(self._client._controller.get_proxies.remote())
        used_s = self._inside(list(proxies.values()), lambda _: time.process_time())
        return {node: seconds or 0 for node, seconds in zip(proxies, used_s, strict=True)}

    def _inside(self, actors: list[Any], function: Callable[..., Any], *args: Any) -> list[Any]:
        """None for an actor that has died, as a batch that is too large can make it."""
        answers = []
        for asked in [actor.__ray_call__.remote(function, *args) for actor in actors]:
            try:
                answers.append(ray.get(asked, timeout=_ANSWER_S))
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
