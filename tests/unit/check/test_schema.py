"""`serve-ext schema`, through a real validator, against the checker's verdicts."""

import json

import jsonschema
import pytest
import yaml

from serve_ext._cli import main
from serve_ext._core.settings import SECTIONS
from serve_ext._ray import schema as ray_schema
from serve_ext._ray.commands import json_schema
from tests.unit.check.samples import APP, FAULTY, deployment

VALIDATOR = jsonschema.Draft7Validator(json_schema.build())


def ours(options):
    return deployment(f"request_router_config: {{request_router_kwargs: {{serve_ext: {options}}}}}")


def test_the_command_prints_a_valid_schema_with_every_key(capsys):
    assert main(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    jsonschema.Draft7Validator.check_schema(schema)
    assert schema["definitions"]["deployment"]["properties"].keys() == (
        ray_schema.load().sections["deployment"].keys
    )


@pytest.mark.parametrize(
    "text",
    [
        APP,
        FAULTY,
        "x-shared: 1\nproxy_location: HeadOnly\nhttp_options: {port: 9000}\n" + APP,
        "proxy_location: Everywhere\n" + APP,
        "http_option: {}\n" + APP,
        "logging_config: {encoding: JSON, log_level: DEBUG}\n" + APP,
        "target_capacity: 200\n" + APP,
        APP + "    args: {anything: [1]}\n    route_prefix: null\n",
        APP + "    port: 80\n",
        APP + "    runtime_env: {pip: [a], plugin: 1, env_vars: {A: b}}\n",
        APP + "    runtime_env: {env_vars: {A: 1}}\n",
        APP + "    runtime_env: {deployments: []}\n",
        APP + "    deployments: [{num_replicas: 1}]\n",
        *(deployment(f"num_replicas: {each}") for each in (2, 0, "auto", "many", "null", "$N")),
        *(deployment(f"max_ongoing_requests: {each}") for each in (8, "'8'", 0, "[]", "'${N}'")),
        deployment("autoscaling_config: null, user_config: {max_concurrent_queries: 1}"),
        deployment("autoscaling_config: {max_replicas: 3, policy: {policy_function: 'a:b'}}"),
        deployment("autoscaling_config: {max_replicas: -1}"),
        deployment("ray_actor_options: {num_gpus: 0.5, resources: {a: 1}, runtime_env: {}}"),
        deployment("ray_actor_options: {num_gpu: 1}"),
        deployment("deployment_actors: [{name: a, actor_class: 'a:B'}]"),
        deployment("request_router_config: {request_router_kwargs: {mine: 1}}"),
        ours("{deadline: 3}"),
        ours("{deadline: {maximum_s: 3}}"),
        ours("{teleport: {}}"),
        ours("{batching: null}"),
    ],
)
def test_it_agrees_with_the_checker(check, text):
    assert VALIDATOR.is_valid(yaml.safe_load(text)) == (check(text)[0] == 0)


@pytest.mark.parametrize("section", SECTIONS)
def test_it_agrees_on_each_of_our_options(check, section):
    for key in SECTIONS[section].model_fields:
        for value in (0, 0.5, 1, "true", "null", "auto", "warn", "any"):
            text = ours(f"{{{section}: {{{key}: {value}}}}}")
            assert VALIDATOR.is_valid(yaml.safe_load(text)) == (check(text)[0] == 0), text
