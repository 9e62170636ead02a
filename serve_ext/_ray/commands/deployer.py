"""Builds and deploys the app that is being tuned. It is an actor, in the app's `runtime_env`."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import ray
from ray.serve import context
from ray.serve._private.build_app import build_app
from ray.serve._private.utils import override_runtime_envs_except_env_vars

from serve_ext import _activation
from serve_ext._batching.wrappers import stored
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
        bound, has_plugin = load(application)
        _activation.deactivate()
        built = self._built = build_app(bound, name=name, route_prefix=f"/{name}")
        self._deployments = {each.name: each for each in built.deployments}
        for entry in application.get("deployments") or ():
            if entry["name"] not in self._deployments:
                raise ValueError(f"the app has no deployment {entry['name']}")
            self._deployments[entry["name"]] = self._deployments[entry["name"]].options(**entry)
        self._written = {
            each.name: _written(self._deployments[each.name], built.ingress_deployment_name)
            for each in deployments_of(built)
        }
        return self._written, has_plugin

    def deploy(self, settings: Mapping[str, tuple[int, int]] | None) -> None:
        """Deploy with these replicas and limits for each deployment. None is for stock Ray."""
        _activation.deactivate()
        deployments, environment = [], ray.get_runtime_context().runtime_env
        for name, deployment in self._deployments.items():
            if name in self._written:
                replicas, limit = (settings or {}).get(name, (1, self._written[name].limit))
                scaling = self._written[name].scaled_to(replicas)
                deployment = deployment.options(max_ongoing_requests=limit, **scaling)
            version = f"{self._built.name}-{'tuned' if settings else 'stock'}"
            options = dict(deployment.ray_actor_options or {})
            own = options.get("runtime_env") or {}
            options["runtime_env"] = override_runtime_envs_except_env_vars(dict(environment), own)
            deployments.append(
                deployment.options(ray_actor_options=options, version=version, _internal=True)
            )
        if settings:
            _activation.activate()
        # Making this object is what marks an app as ours.
        app = dataclasses.replace(self._built, deployments=deployments)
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
    )


def _batched(holder: Any) -> tuple[str, Batched]:
    shape, extras = discovery.shape_of(holder), stored(holder) or {}
    keeps_size = bool(holder.batch_size_fn or extras.get("length_fn") or extras.get("sizes"))
    return shape.name, Batched(shape.size, holder.batch_wait_timeout_s, keeps_size)
