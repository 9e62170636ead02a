"""Builds and deploys the app that is being tried. It is an actor, in the app's `runtime_env`."""

import dataclasses
import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import ray
from ray.serve import context
from ray.serve._private.build_app import build_app
from ray.serve._private.utils import override_runtime_envs_except_env_vars

from serve_ext import _activation
from serve_ext._batching.wrappers import stored
from serve_ext._core.settings import KEY, merged
from serve_ext._deploy import discovery
from serve_ext._ray.commands.build import load
from serve_ext._ray.deploy import deployments_of


class Batched(NamedTuple):
    """One batched function, as its code set it."""

    size: int
    wait_s: float
    # Its size is only a ceiling, below which the queue goes by tokens, lengths or fixed sizes.
    keeps_size: bool


class Written(NamedTuple):
    """One deployment, as its code and the user's config set it."""

    is_ingress: bool
    limit: int
    functions: dict[str, Batched]
    # What each replica asks of the cluster.
    resources: dict[str, float]
    autoscaling: dict[str, Any] | None
    router_config: dict[str, Any]
    # How many it starts with.
    replicas: int = 1

    def scaled_to(self, replicas: int, may_grow: bool = False) -> dict[str, Any]:
        """The keys that give it so many. One that autoscales goes on doing so."""
        if self.autoscaling is None:
            return {"num_replicas": replicas}
        kept = {key: value for key, value in self.autoscaling.items() if key != "initial_replicas"}
        most = max(replicas, kept.get("max_replicas", 1)) if may_grow else replicas
        return {"autoscaling_config": {**kept, "min_replicas": replicas, "max_replicas": most}}


class Deployer:
    """It keeps each deployment's version, so a new limit or count restarts no replica."""

    def build(
        self, application: dict[str, Any], app_dir: str, name: str
    ) -> tuple[dict[str, Written], bool]:
        """Build the app. Returns its deployments' settings, and whether it imports the plugin."""
        sys.path.insert(0, app_dir)
        self._bound, has_plugin = load(application)
        self._entries = application.get("deployments") or ()
        built = self._built = self._build(name, f"/{name}")
        self._written = {
            each.name: _written(each, built.ingress_deployment_name)
            for each in deployments_of(built)
        }
        return self._written, has_plugin

    def deploy(self, settings: Mapping[str, tuple[int, int]] | None) -> None:
        """Deploy with these replicas and limits for each deployment. None is for stock Ray."""
        options = {}
        for name, written in self._written.items():
            replicas, limit = (settings or {}).get(name, (1, written.limit))
            options[name] = {"max_ongoing_requests": limit, **written.scaled_to(replicas)}
        _deploy(self._built, options, has_plugin=bool(settings))

    def deploy_as_written(
        self, name: str, prefix: str, has_plugin: bool, consenting: Collection[str]
    ) -> None:
        """The deployments in `consenting` let the plugin raise their limits."""
        consent = {"request_router_kwargs": {KEY: {"batching": {"auto_limit": True}}}}
        options = {
            each: {"request_router_config": merged(self._written[each].router_config, consent)}
            for each in consenting
        }
        _deploy(self._build(name, prefix), options, has_plugin)

    def _build(self, name: str, prefix: str) -> Any:
        """The app with its config's entries applied, and as yet with nothing of the plugin's."""
        _activation.deactivate()
        built = build_app(self._bound, name=name, route_prefix=prefix)
        deployments = {each.name: each for each in built.deployments}
        for entry in self._entries:
            if entry["name"] not in deployments:
                raise ValueError(f"the app has no deployment {entry['name']}")
            deployments[entry["name"]] = deployments[entry["name"]].options(**entry)
        return dataclasses.replace(built, deployments=list(deployments.values()))


def _deploy(built: Any, options: Mapping[str, dict[str, Any]], has_plugin: bool) -> None:
    _activation.deactivate()
    deployments, environment = [], dict(ray.get_runtime_context().runtime_env)
    if not has_plugin:
        # An app that imports the plugin does so in its replicas too.
        environment["env_vars"] = {**environment.get("env_vars", {}), "SERVE_EXT_DISABLE": "1"}
    version = f"{built.name}-{'ours' if has_plugin else 'stock'}"
    for each in built.deployments:
        deployment = each.options(**options.get(each.name, {}))
        actor = dict(deployment.ray_actor_options or {})
        own = actor.get("runtime_env") or {}
        actor["runtime_env"] = override_runtime_envs_except_env_vars(environment, own)
        deployments.append(
            deployment.options(ray_actor_options=actor, version=version, _internal=True)
        )
    if has_plugin:
        _activation.activate()
    # Making this object is what marks an app as ours.
    app = dataclasses.replace(built, deployments=deployments)
    context._get_global_client().deploy_applications([app], wait_for_applications_running=False)


def _written(deployment: Any, ingress: str) -> Written:
    config, options = deployment._deployment_config, deployment.ray_actor_options or {}
    holders, scaling = discovery.batch_holders(deployment.func_or_class), config.autoscaling_config
    resources = {"CPU": options.get("num_cpus", 1), "GPU": options.get("num_gpus")}
    resources |= {"memory": options.get("memory"), **(options.get("resources") or {})}
    return Written(
        is_ingress=deployment.name == ingress,
        limit=config.max_ongoing_requests,
        functions=dict(map(_batched, holders)),
        resources={name: amount for name, amount in resources.items() if amount},
        autoscaling=scaling and scaling.model_dump(mode="json", exclude_defaults=True),
        router_config=config.request_router_config.model_dump(mode="json", exclude_defaults=True),
        replicas=(scaling.initial_replicas or scaling.min_replicas)
        if scaling
        else config.num_replicas,
    )


def _batched(holder: Any) -> tuple[str, Batched]:
    shape, extras = discovery.shape_of(holder), stored(holder) or {}
    keeps_size = bool(holder.batch_size_fn or extras.get("length_fn") or extras.get("sizes"))
    return shape.name, Batched(shape.size, holder.batch_wait_timeout_s, keeps_size)
