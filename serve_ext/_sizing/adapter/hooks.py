"""Sizing's hooks. They are part of the `batching` extension, so one switch turns off both."""

from typing import Any

from serve_ext._ray.targets import (
    REPLICA_ADMITS,
    REPLICA_COUNTS,
    REPLICA_RECONFIGURED,
    REPLICA_STARTED,
    REPLICA_UNPACKS,
    YAML_APPLIED,
    having,
)
from serve_ext._sizing.adapter import app_limits
from serve_ext._sizing.adapter.gate import WeighedReceive
from serve_ext._sizing.adapter.replica import replica
from serve_ext.extension import APP_BUILT, Hook, Target, contained

_CONTEXT = "ray.serve.context"
_REPLICA = "ray.serve._private.replica"
_USER_CODE_WRAPPED = Target(
    _REPLICA, "UserCallableWrapper.__init__", ("local_testing_mode", "deployment_config")
)


def _admit(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    accepted = wrapped(*args, **kwargs)
    if gate := replica.gate:
        with contained("keeping to the window"):
            gate.will_reply_to(args[0])
            return accepted and gate.admits(args[0])
    return accepted


def _count(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    ongoing = wrapped(*args, **kwargs)
    if gate := replica.gate:
        with contained("reporting the window"):
            return gate.count_to_report(ongoing)
    return ongoing


def _weigh(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    unpacked = wrapped(*args, **kwargs)
    if (gate := replica.gate) and not args[0].is_http_request:
        with contained("weighing a request"):
            gate.weigh_arguments(*unpacked[:2])
    return unpacked


def _weigh_body(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if (gate := replica.gate) and len(args) > 3:
        args = (*args[:3], WeighedReceive(args[3], gate), *args[4:])
    return wrapped(*args, **kwargs)


def _run(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    slot = wrapped(*args, **kwargs)
    if gate := replica.gate:
        with contained("counting the models in use"):
            return gate.while_running(slot, args[0])
    return slot


HOOKS = (
    Hook(REPLICA_ADMITS, _admit),
    Hook(REPLICA_COUNTS, _count),
    Hook(REPLICA_UNPACKS, _weigh),
    Hook(Target(_REPLICA, "UserCallableWrapper.call_http_entrypoint", ("receive",)), _weigh_body),
    Hook(Target(_REPLICA, "Replica._start_request", ("request_metadata",)), _run),
    Hook(APP_BUILT, app_limits.size_app),
    Hook(YAML_APPLIED, app_limits.size_under_yaml),
    Hook(REPLICA_STARTED, replica.start),
    Hook(REPLICA_RECONFIGURED, replica.reconfigure),
    Hook(_USER_CODE_WRAPPED, replica.start_locally),
)
NEEDS = (
    Target(_CONTEXT, "_get_internal_replica_context"),
    having(_CONTEXT, "ReplicaContext", "_deployment_config deployment"),
    having(
        _REPLICA,
        "Replica",
        "_controller_handle _deployment_config _deployment_id _semaphore _shutting_down "
        "_user_callable_wrapper",
    ),
    having(
        "ray.serve._private.utils", "Semaphore", "_get_value_fn _value _wake_up_next get_max_value"
    ),
    having("ray.serve._private.controller", "ServeController", "get_grpc_config get_http_config"),
    having(
        "ray.serve._private.common",
        "RequestMetadata",
        "is_direct_ingress is_http_request multiplexed_model_id",
    ),
    having(_REPLICA, "UserCallableWrapper", "_deployment_def _user_code_event_loop"),
    having("ray.dag.py_obj_scanner", "_PyObjScanner", "clear find_nodes"),
)
