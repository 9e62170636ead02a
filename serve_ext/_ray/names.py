"""The internals of Ray's that our modules import. Importing this never fails.

A name that the installed Ray lacks is a placeholder here. Each name is also a target of the parts
that use it (`targets.py`), so only those parts step aside, and the placeholder is never used.
"""

from importlib import import_module
from typing import Any

# Each name's module, by which a test checks that it is a target.
MODULES: dict[str, str] = {}


def _take(module: str, name: str, placeholder: Any = None) -> Any:
    """The placeholder is a class, unless the name is that of a constant."""
    MODULES[name] = module = f"ray.{module}"
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError):
        return type(name, (Exception,), {}) if placeholder is None else placeholder


_SERVE = "serve._private"
_COMMON, _CONSTANTS = f"{_SERVE}.common", f"{_SERVE}.constants"

ASGIRequest = _take("serve.generated.serve_pb2", "ASGIRequest")
ASGIResponse = _take("serve.generated.serve_pb2", "ASGIResponse")
ActorReplicaResult = _take(f"{_SERVE}.replica_result", "ActorReplicaResult")
AsyncioActorExit = _take("exceptions", "AsyncioActorExit")
BatchTraceContextManager = _take(f"{_SERVE}.tracing_utils", "BatchTraceContextManager")
DeploymentConfig = _take(f"{_SERVE}.config", "DeploymentConfig")
MessagePackSerializer = _take("_raylet", "MessagePackSerializer")
PendingRequest = _take(f"{_SERVE}.request_router.common", "PendingRequest")
PyObjScanner = _take("dag.py_obj_scanner", "_PyObjScanner")
ReplicaConfig = _take(f"{_SERVE}.config", "ReplicaConfig")
ReplicaQueueLengthInfo = _take(_COMMON, "ReplicaQueueLengthInfo")
ReplicaResult = _take(f"{_SERVE}.replica_result", "ReplicaResult")
RequestMetadata = _take(_COMMON, "RequestMetadata")
StreamingHTTPRequest = _take(_COMMON, "StreamingHTTPRequest")
async_task_id = _take("_raylet", "async_task_id")
constants = _take(_SERVE, "constants")
default_impl = _take(_SERVE, "default_impl")
gRPCReplicaWrapper = _take(f"{_SERVE}.request_router.replica_wrapper", "gRPCReplicaWrapper")
gRPCStatusError = _take("serve.exceptions", "gRPCStatusError")
gRPCStreamingRequest = _take(_COMMON, "gRPCStreamingRequest")
get_local_object_locations = _take("experimental", "get_local_object_locations")
get_system_memory = _take("_common.utils", "get_system_memory")
get_trace_context = _take(f"{_SERVE}.tracing_utils", "get_trace_context")
get_used_memory = _take("_private.utils", "get_used_memory")
internal_kv_get_gcs_client = _take("experimental.internal_kv", "internal_kv_get_gcs_client")
is_core_tracing_enabled = _take("util.tracing.tracing_helper", "_is_tracing_enabled")
is_tracing_enabled = _take(f"{_SERVE}.tracing_utils", "is_tracing_enabled")
parse_request_timeout_header = _take(f"{_SERVE}.http_util", "parse_request_timeout_header")
validate_route_prefix = _take(f"{_SERVE}.utils", "validate_route_prefix")

COUNTS_ON_HANDLES = _take(_CONSTANTS, "RAY_SERVE_COLLECT_AUTOSCALING_METRICS_ON_HANDLE", False)
DEFAULT_TARGET_ONGOING_REQUESTS = _take(_CONSTANTS, "DEFAULT_TARGET_ONGOING_REQUESTS", 0)
DISCONNECT_DISABLED_HEADER = _take(_CONSTANTS, "SERVE_HTTP_REQUEST_DISCONNECT_DISABLED_HEADER", "")
HAS_HAPROXY = _take(_CONSTANTS, "RAY_SERVE_ENABLE_HA_PROXY", False)
SERVE_NAMESPACE = _take(_CONSTANTS, "SERVE_NAMESPACE", "")
TIMEOUT_HEADER = _take(_CONSTANTS, "SERVE_HTTP_REQUEST_TIMEOUT_S_HEADER", "")
