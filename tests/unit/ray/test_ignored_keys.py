"""Each key that we call ignored has no effect under Ray's own logic, and each other key has one."""

import copy
import itertools

import pytest
from ray.serve._private.application_state import override_deployment_info
from ray.serve._private.config import DeploymentConfig, ReplicaConfig
from ray.serve._private.deployment_info import DeploymentInfo
from ray.serve.schema import ServeDeploySchema

from serve_ext._deploy import keys
from serve_ext._ray import schema
from tests.unit.helpers import first_quick

DEPLOYMENT = {
    "name": "Model",
    "autoscaling_config": {"max_replicas": 4, "policy": {}},
    "ray_actor_options": {"num_cpus": 1},
    "request_router_config": {"max_backoff_s": 1},
    "logging_config": {},
}
APPLICATION = {"name": "app", "import_path": "module:app", "deployments": [DEPLOYMENT]}
CONFIG = {"applications": [APPLICATION], "http_options": {}, "grpc_options": {}}
SECTIONS = {
    "config": lambda config: config,
    "http_options": lambda config: config["http_options"],
    "grpc_options": lambda config: config["grpc_options"],
    "application": lambda config: config["applications"][0],
    "deployment": lambda config: config["applications"][0]["deployments"][0],
    "policy": lambda config: SECTIONS["autoscaling_config"](config)["policy"],
    **{
        name: lambda config, name=name: SECTIONS["deployment"](config)[name]
        for name in DEPLOYMENT.keys() - {"name"}
    },
}
KEYS = {
    *itertools.chain.from_iterable(section.keys for section in schema.load().sections.values()),
    *keys._RENAMED,
    *keys._BATCH_KEYS,
    *keys._OURS,
    *(key for _, key in keys._REMOVED),
    "numReplicas",
}
BUILT = DeploymentInfo(DeploymentConfig(), ReplicaConfig.create("a.B"), 0, "job", route_prefix="/")
ROUTER = {
    "Model": BUILT.deployment_config.request_router_config.get_serialized_request_router_cls()
}


def effect(section=None, key=None, value=3):
    config = copy.deepcopy(CONFIG)
    if section:
        SECTIONS[section](config)[key] = value
    parsed = ServeDeploySchema.model_validate(config)
    info = override_deployment_info({"Model": BUILT}, parsed.applications[0], None, ROUTER)["Model"]
    rest = parsed.model_dump(exclude={"applications": {0: {"deployments"}}})
    return rest, info.deployment_config.model_dump(), vars(info.replica_config), info.route_prefix


@pytest.mark.parametrize("section", first_quick(sorted(SECTIONS), 3))
def test_ray_does_with_a_stray_key_what_we_say(section):
    baseline = effect()
    for key in sorted(KEYS - schema.load().sections[section].keys):
        message = keys.explain(schema.load(), section, key, 3).message
        if "ignores it" in message:
            assert effect(section, key) == baseline, key
        else:
            with pytest.raises(ValueError, match=key):
                effect(section, key)


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ("deployment", "max_ongoing_requests"),
        ("autoscaling_config", "smoothing_factor"),
        ("ray_actor_options", "num_gpus"),
        ("http_options", "port"),
    ],
)
def test_that_method_does_see_an_effect(section, key):
    assert effect(section, key) != effect()
