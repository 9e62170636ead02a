"""Sizing's hooks. They are part of the `batching` extension, so one switch turns off both."""

import asyncio
from typing import Any

from serve_ext._hooks import InnerHook
from serve_ext._ray.targets import (
    REPLICA_ADMITS,
    REPLICA_COUNTS,
    REPLICA_RECONFIGURED,
    REPLICA_STARTED,
    REPLICA_UNPACKS,
    YAML_APPLIED,
    having,
)
from serve_ext._sizing.adapter import app_limits, handlers
from serve_ext._sizing.adapter.gate import WeighedReceive
from serve_ext._sizing.adapter.replica import replica
from serve_ext.extension import APP_BUILT, Hook, Target, contained

_CONTEXT = "ray.serve.context"
_HANDLE = "ray.serve.handle"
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
    if (gate := replica.gate) and len(args) > 2:
        args = (*args[:2], WeighedReceive(args[2], gate), *args[3:])
    return wrapped(*args, **kwargs)


def _run(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    slot = wrapped(*args, **kwargs)
    if gate := replica.gate:
        with contained("counting the models in use"):
            return gate.while_running(slot, args[0])
    return slot


def _ended(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if (gate := replica.gate) and (request := handlers.current.get()):
        with contained("counting a request's failure"):
            error, status = args[:2]
            if error is None or isinstance(error, Exception):
                gate.ended(request, error is not None or str(status).startswith("5"))
    return wrapped(*args, **kwargs)


def _called(wrapped: Any, handle: Any, args: Any, kwargs: Any) -> Any:
    response = wrapped(*args, **kwargs)
    if (gate := replica.gate) and gate.follows(handle.app_name, handle.deployment_name):
        handlers.mark_as_sized_for(response)
    return response


async def _shut_down(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    draining = asyncio.ensure_future(replica.gate.drain()) if replica.gate else None
    try:
        return await wrapped(*args, **kwargs)
    finally:
        if draining:
            draining.cancel()


HOOKS = (
    InnerHook(Target(_REPLICA, "UserCallableWrapper.call_user_method"), handlers.call),
    InnerHook(Target(_REPLICA, "UserCallableWrapper._call_user_generator"), handlers.call_stream),
    InnerHook(Target(_REPLICA, "UserCallableWrapper._call_http_entrypoint"), handlers.call_http),
    Hook(Target(_HANDLE, "DeploymentHandle.remote"), _called),
    Hook(Target(_HANDLE, "DeploymentResponse.__await__"), handlers.await_response),
    Hook(Target(_HANDLE, "DeploymentResponseGenerator.__anext__"), handlers.read_response),
    Hook(Target(_REPLICA, "Replica._record_errors_and_metrics", ("status_code",)), _ended),
    Hook(Target(_REPLICA, "Replica.perform_graceful_shutdown"), _shut_down),
    Hook(REPLICA_ADMITS, _admit),
    Hook(REPLICA_COUNTS, _count),
    Hook(REPLICA_UNPACKS, _weigh),
    Hook(Target(_REPLICA, "UserCallableWrapper._call_http_entrypoint", ("receive",)), _weigh_body),
    Hook(Target(_REPLICA, "Replica._start_request", ("request_metadata",)), _run),
    Hook(APP_BUILT, app_limits.size_app),
    Hook(YAML_APPLIED, app_limits.size_under_yaml),
    Hook(REPLICA_STARTED, replica.start),
    Hook(REPLICA_RECONFIGURED, replica.reconfigure),
    Hook(_USER_CODE_WRAPPED, replica.start_locally),
)
NEEDS = (
    having(
        "ray.experimental",
        "internal_kv",
        "_internal_kv_del _internal_kv_get _internal_kv_list _internal_kv_put",
    ),
    Target(_CONTEXT, "_get_internal_replica_context"),
    having(_CONTEXT, "ReplicaContext", "_deployment_config deployment"),
    having(
        _REPLICA,
        "Replica",
        "_controller_handle _deployment_config _deployment_id _replica_id _semaphore "
        "_shutting_down _user_callable_wrapper _version",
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
