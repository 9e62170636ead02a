"""All that we need of Ray's internals, apart from the functions that `extensions.py` wraps.

A part's targets are checked before any of its hooks is applied. A `Piece` must also have a verified
fingerprint. A test finds any private name that the code uses and that is not listed here.
"""

from serve_ext._hooks import Positional, Target
from serve_ext._ray.fingerprints import Piece

_PRIVATE = "ray.serve._private"
BATCHING = "ray.serve.batching"
COMMON = f"{_PRIVATE}.common"
CONFIG = f"{_PRIVATE}.config"
CONTEXT = "ray.serve.context"
HANDLE = "ray.serve.handle"
HTTP = f"{_PRIVATE}.http_util"
RESPONSES = f"{_PRIVATE}.proxy_response_generator"
LOCAL = f"{_PRIVATE}.local_testing_mode"
MULTIPLEX = "ray.serve.multiplex"
PROXY = f"{_PRIVATE}.proxy"
REPLICA = f"{_PRIVATE}.replica"
ROUTER = f"{_PRIVATE}.router"
SCALING = f"{_PRIVATE}.autoscaling_state"
_CONSTANTS, _RESULT, _UTILS = (f"{_PRIVATE}.{n}" for n in ("constants", "replica_result", "utils"))
_SERIALIZATION = "ray._private.serialization"
_REQUEST_ROUTER = f"{_PRIVATE}.request_router.request_router"
_RUNNING_REPLICA = f"{_PRIVATE}.request_router.replica_wrapper"

APP_BUILT = Target(f"{_PRIVATE}.build_app", "BuiltApplication.__init__", ("deployments",))


def having(module: str, path: str, fields: str) -> Target:
    """A class or a module that we do not wrap, with the names that we read from it."""
    return Target(module, path, fields=tuple(fields.split()))


def _methods(module: str, owner: str, **parameters: str) -> tuple[Target, ...]:
    """Methods that we call, or wrap on an instance, with their first parameters in order."""
    return tuple(
        Positional(module, f"{owner}.{name}", tuple(names.split()))
        for name, names in parameters.items()
    )


def _pieces(module: str, owner: str, names: str) -> tuple[Target, ...]:
    """Methods of a class, or with no `owner` a module's own functions and classes."""
    return tuple(Piece(module, f"{owner}.{name}".lstrip(".")) for name in names.split())


PROPAGATION = (
    Target(CONFIG, "DeploymentConfig", ("user_configured_option_names", "request_router_config")),
    Target(CONFIG, "ReplicaConfig.__init__", ("serialized_deployment_def",)),
    having(
        CONFIG,
        "DeploymentConfig",
        "autoscaling_config backpressure_config graceful_shutdown_timeout_s health_check_timeout_s "
        "max_ongoing_requests max_queued_requests needs_pickle num_replicas",
    ),
    having(CONFIG, "ReplicaConfig", "serialized_deployment_def"),
    having("ray.serve.deployment", "Deployment", "_deployment_config _replica_config"),
    having(f"{_PRIVATE}.build_app", "BuiltApplication", "name deployments"),
    having(f"{_PRIVATE}.deployment_info", "DeploymentInfo", "deployment_config"),
    having("ray._private", "worker", "global_worker"),
    having("ray._private.worker", "Worker", "mode"),
)

# What several parts need.

_REQUESTS = (
    having(
        COMMON,
        "RequestMetadata",
        "_by_reference call_method grpc_context internal_request_id is_direct_ingress "
        "is_grpc_request is_http_request is_streaming multiplexed_model_id request_id route "
        "session_id",
    ),
    having(COMMON, "DeploymentID", "app_name name"),
)
_REPLICAS = (
    having(
        REPLICA,
        "Replica",
        "_deployment_config _deployment_id _user_callable_wrapper max_ongoing_requests",
    ),
    having(COMMON, "DeploymentID", "app_name name"),
)
_SLOTS = (
    *_REQUESTS,
    *_REPLICAS,
    having(REPLICA, "Replica", "_semaphore"),
    having(_UTILS, "Semaphore", "_get_value_fn _value _waiters _wake_up_next get_max_value"),
    Piece(_UTILS, "Semaphore"),
    Piece(REPLICA, "Replica._start_request"),
)
# Ray counts a replica's requests once right after each admission, for its reply.
_REPLIES = _pieces(REPLICA, "Replica", "get_num_ongoing_requests handle_request_with_rejection")
ROUTERS = (
    having(
        ROUTER,
        "AsyncioRouter",
        "_metrics_manager _request_router _request_router_kwargs _running_replicas",
    ),
    having(ROUTER, "RouterMetricsManager", "_deployment_config _deployment_id"),
)
_REQUEST_ROUTERS = (
    *_REQUESTS,
    *ROUTERS,
    *_methods(
        _REQUEST_ROUTER,
        "RequestRouter",
        _choose_replica_for_request="pending_request is_retry",
        _compute_backoff_s="attempt",
        _fulfill_next_pending_request="",
        choose_replicas="",
        on_new_queue_len_info="replica_id num_ongoing_requests",
        update_replicas="replicas",
    ),
    having(_REQUEST_ROUTER, "RequestRouter", "_deployment_id curr_replicas max_num_routing_tasks"),
    having(
        _REQUEST_ROUTER,
        "PendingRequest",
        "args future kwargs metadata reset_future routing_context",
    ),
    having(ROUTER, "AsyncioRouter", "_event_loop _self_actor_id"),
    having(ROUTER, "RouterMetricsManager", "num_queued_requests"),
)
_RESULTS = _pieces(_RESULT, "", "ActorReplicaResult gRPCReplicaResult")
_SERIALISING = (
    having(
        _SERIALIZATION,
        "SerializationContext",
        "get_and_clear_contained_object_refs set_in_band_serialization "
        "set_out_of_band_serialization",
    ),
    *_pieces(_SERIALIZATION, "SerializationContext", "_serialize_to_msgpack _serialize_to_pickle5"),
    having("ray._private.worker", "Worker", "get_serialization_context"),
    having("ray._raylet", "MessagePackSerializer", "dumps loads"),
    Target("ray._raylet", "async_task_id"),
    having(REPLICA, "UserCallableWrapper", "_run_user_code_in_separate_thread"),
)

# The parts of the router extension.

PROBE_DEADLINE = (
    *_methods(_REQUEST_ROUTER, "RequestRouter", _probe_queue_lens="replicas backoff_index"),
    having(
        _REQUEST_ROUTER,
        "RequestRouter",
        "max_queue_len_response_deadline_s queue_len_response_deadline_s",
    ),
)

ROUTER_QUEUE = (
    *_SLOTS,
    *_REPLIES,
    *_REQUEST_ROUTERS,
    *PROBE_DEADLINE,
    *_pieces(
        _REQUEST_ROUTER,
        "RequestRouter",
        "_choose_replica_for_request _choose_replicas_with_backoff _fulfill_next_pending_request "
        "_fulfill_pending_requests _get_next_pending_request_to_route _probe_queue_lens "
        "_select_from_candidate_replicas",
    ),
    Piece(_REQUEST_ROUTER, "FIFOMixin"),
    Piece(f"{_PRIVATE}.request_router.pow_2_router", "PowerOfTwoChoicesRequestRouter"),
    *_pieces(ROUTER, "AsyncioRouter", "_route_and_send_request_once route_and_send_request"),
    Piece(REPLICA, "Replica.reserve_slot"),
    *_methods(
        _REQUEST_ROUTER,
        "RequestRouter",
        _record_queue_wait_time="pending_request",
        _update_running_replicas="running_replicas",
        choose_replicas="candidate_replicas pending_request",
        decrement_queue_len_cache="replica_id",
        on_replica_actor_died="replica_id",
        on_replica_actor_unavailable="replica_id",
        on_request_completed="replica_id internal_request_id",
        on_send_request="replica_id",
    ),
    having(
        _REQUEST_ROUTER,
        "RequestRouter",
        "_pending_requests_to_fulfill _replicas_list _use_replica_queue_len_cache "
        "num_pending_requests num_routing_tasks_gauge num_routing_tasks_in_backoff_gauge "
        "replica_queue_len_cache target_num_routing_tasks",
    ),
    *_methods(_REQUEST_ROUTER, "LocalityMixin", apply_locality_routing="pending_request"),
    *_methods(_REQUEST_ROUTER, "MultiplexMixin", apply_multiplex_routing="pending_request"),
    having(f"{_PRIVATE}.request_router.common", "RequestRoutingContext", "should_backoff"),
    Target(ROUTER, "RouterMetricsManager.wrap_request_assignment"),
    Target(_RUNNING_REPLICA, "RunningReplica.get_queue_len", ("deadline_s",)),
    having(
        _RUNNING_REPLICA,
        "RunningReplica",
        "_actor_handle actor_id is_cross_language max_ongoing_requests replica_id",
    ),
    *_methods(REPLICA, "ReplicaActor", reserve_slot="request_metadata slot_token"),
    having(REPLICA, "Replica", "_quiescing"),
)

EJECTION = (
    *_RESULTS,
    having(
        "ray.serve",
        "context",
        "_add_request_pending_assignment _get_requests_pending_assignment "
        "_remove_request_pending_assignment",
    ),
    having("ray._raylet", "CoreWorker", "get_objects peek_object_ref_stream"),
    having("ray._private.worker", "Worker", "deserialize_objects"),
    Target("ray.experimental", "get_local_object_locations"),
    having("ray.serve.exceptions", "gRPCStatusError", "grpc_code original_exception"),
)

SELF_EJECTION = (
    *_SLOTS,
    Target(_CONSTANTS, "RAY_SERVE_ENABLE_HA_PROXY"),
    Target("ray.experimental.internal_kv", "internal_kv_get_gcs_client"),
    having(REPLICA, "Replica", "_ingress _num_queued_requests _replica_id"),
    having(COMMON, "ReplicaID", "unique_id"),
    having("ray.serve.exceptions", "gRPCStatusError", "original_exception"),
)

REPLAY = (
    Piece(PROXY, "HTTPProxy.receive_asgi_messages"),
    Piece(PROXY, "gRPCProxy.receive_grpc_messages"),
    having(COMMON, "gRPCStreamingRequest", "session_id"),
    having(PROXY, "HTTPProxy", "asgi_receive_queues"),
    having(PROXY, "gRPCProxy", "_streaming_sessions"),
)

# The batching extension, and its parts.

LIMITS = (
    having(
        BATCHING,
        "_LazyBatchQueueWrapper",
        "batch_size_fn handle_batch_func max_batch_size max_concurrent_batches set_max_batch_size",
    ),
    Target(_CONSTANTS, "DEFAULT_TARGET_ONGOING_REQUESTS"),
    having("ray.dag.py_obj_scanner", "_PyObjScanner", "clear find_nodes"),
)

BATCH_QUEUE = (
    *_REQUESTS,
    *_REPLICAS,
    *_SERIALISING,
    *_pieces(
        BATCHING,
        "",
        "_BatchQueue _GeneratorResult _LazyBatchQueueWrapper _SingleRequest _batch_args_kwargs "
        "batch",
    ),
    *_pieces(
        REPLICA, "UserCallableWrapper", "_call_func_or_gen _call_user_generator _run_user_code"
    ),
    Target(CONTEXT, "_RequestContext", ("multiplexed_model_id", "_internal_request_id")),
    having(CONTEXT, "ReplicaContext", "_deployment_config"),
    having(
        "ray.serve",
        "context",
        "_get_internal_replica_context _set_batch_request_context _unset_request_context",
    ),
    having(
        _PRIVATE,
        "constants",
        "BATCH_EXECUTION_TIME_BUCKETS_MS BATCH_SIZE_BUCKETS BATCH_UTILIZATION_BUCKETS_PERCENT "
        "BATCH_WAIT_TIME_BUCKETS_MS",
    ),
    Target(f"{_PRIVATE}.tracing_utils", "BatchTraceContextManager"),
    Target(f"{_PRIVATE}.tracing_utils", "is_tracing_enabled"),
    Target(REPLICA, "UserCallableWrapper.__init__", ("local_testing_mode", "deployment_config")),
    having(REPLICA, "UserCallableWrapper", "_deployment_def _user_code_event_loop user_callable"),
)

WINDOW = (
    *_SLOTS,
    *_REPLIES,
    *_pieces(REPLICA, "Replica", "_can_accept_request"),
    Target("ray.experimental.internal_kv", "internal_kv_get_gcs_client"),
    Target("ray._common.utils", "get_system_memory"),
    Target("ray._private.utils", "get_used_memory"),
    Target(_CONSTANTS, "SERVE_NAMESPACE"),
    having(REPLICA, "Replica", "_controller_handle _replica_id _shutting_down _version"),
    having(COMMON, "ReplicaID", "to_full_id_str"),
    having(f"{_PRIVATE}.version", "DeploymentVersion", "code_version"),
    having(f"{_PRIVATE}.controller", "ServeController", "get_grpc_config get_http_config"),
)

# The parts of the transport extension.

BUNDLES = (
    *_REPLICAS,
    *_REQUEST_ROUTERS,
    *_RESULTS,
    *_SERIALISING,
    *_pieces(
        REPLICA,
        "ReplicaActor",
        "_preprocess_request_args handle_request_streaming handle_request_with_rejection",
    ),
    *_pieces(
        REPLICA,
        "Replica",
        "HandleRequestWithRejection HandleRequestWithRejectionStreaming _on_request_cancelled "
        "handle_request_with_rejection reserve_slot",
    ),
    Piece(REPLICA, "_wrap_grpc_call"),
    Piece(_RUNNING_REPLICA, "ActorReplicaWrapper.send_request_python"),
    Piece(_RUNNING_REPLICA, "gRPCReplicaWrapper.send_request_python"),
    Piece(_RUNNING_REPLICA, "RunningReplica.try_send_request"),
    Piece(HTTP, "ASGIReceiveProxy"),
    having(_RUNNING_REPLICA, "RunningReplica", "_actor_handle actor_id is_cross_language stub"),
    Positional(_RUNNING_REPLICA, "gRPCReplicaWrapper", ("stub", "actor_id")),
    Positional(COMMON, "RequestMetadata", ("request_id", "internal_request_id", "call_method")),
    having(COMMON, "RequestMetadata", "request_serialization response_serialization"),
    Target(COMMON, "StreamingHTTPRequest.__init__", ("asgi_scope", "receive_asgi_messages")),
    Positional(COMMON, "ReplicaQueueLengthInfo", ("accepted", "num_ongoing_requests")),
    having("ray.serve.generated", "serve_pb2", "ASGIRequest ASGIResponse"),
    having(
        "ray.serve",
        "context",
        "_add_in_flight_request _get_internal_replica_context _get_serve_request_context "
        "_remove_in_flight_request",
    ),
    having(CONTEXT, "_RequestContext", "_internal_request_id cancel_on_parent_request_cancel"),
    Target(_CONSTANTS, "SERVE_HTTP_REQUEST_DISCONNECT_DISABLED_HEADER"),
    having(HTTP, "ASGIReceiveProxy", "_disconnect_message queue"),
    having(HTTP, "MessageQueue", "_message_queue"),
    having(_RESULT, "ReplicaResult", "get_rejection_response"),
    having(HANDLE, "DeploymentResponseGenerator", "_replica_result"),
    Target("ray.exceptions", "AsyncioActorExit"),
    Target("ray.util.tracing.tracing_helper", "_is_tracing_enabled"),
    having("ray._private.worker", "Worker", "actor_id actors"),
    having(PROXY, "ProxyActor.__ray_actor_class__", "_start_http_server_task http_proxy"),
    having(PROXY, "HTTPProxy", "asgi_receive_queues"),
)

LISTS = (
    *_SLOTS,
    *_REPLIES,
    *_REQUEST_ROUTERS,
    *_RESULTS,
    *_SERIALISING,
    Piece(ROUTER, "AsyncioRouter._route_and_send_request_once"),
    *_methods(ROUTER, "AsyncioRouter", assign_request="request_meta"),
    *_pieces(ROUTER, "RouterMetricsManager", "wrap_queued_request wrap_request_assignment"),
    Piece(REPLICA, "UserCallableWrapper._call_user_generator"),
    Target(_PRIVATE, "default_impl"),
    Positional(f"{_PRIVATE}.default_impl", "get_request_metadata", ("init_options",)),
    Target(f"{_PRIVATE}.tracing_utils", "get_trace_context"),
    Target(_CONSTANTS, "RAY_SERVE_COLLECT_AUTOSCALING_METRICS_ON_HANDLE"),
    Target(CONTEXT, "_RequestContext", ("_internal_request_id", "cancel_on_parent_request_cancel")),
    having("ray.serve", "context", "_get_serve_request_context _serve_request_context"),
    having(HANDLE, "DeploymentHandle", "_router handle_options init_options"),
    having(ROUTER, "SingletonThreadRouter", "_asyncio_router"),
    having(ROUTER, "AsyncioRouter", "_deployment_available _request_router_initialized"),
    having(ROUTER, "RouterMetricsManager", "_queries_lock num_requests_sent_to_replicas"),
    having(REPLICA, "Replica", "_metrics_manager"),
    having(REPLICA, "ReplicaMetricsManager", "_num_ongoing_requests"),
    having(REPLICA, "UserCallableWrapper", "get_user_method_info"),
    having(REPLICA, "UserMethodInfo", "callable"),
    having("ray._private.worker", "Worker", "actor_id actors"),
)

ASSIGNMENT = (
    *_pieces(
        ROUTER,
        "AsyncioRouter",
        "_register_completion_callback _register_decrement_queue_len_cache_callback "
        "_resolve_args_with_metrics _route_and_send_request_once assign_request "
        "route_and_send_request",
    ),
    *_pieces(ROUTER, "RouterMetricsManager", "wrap_queued_request wrap_request_assignment"),
    *_pieces(ROUTER, "SingletonThreadRouter", "_wrap_asyncio_call_in_future assign_request"),
    Piece(ROUTER, "CurrentLoopRouter.assign_request"),
    having(COMMON, "RequestMetadata", "_on_separate_loop"),
    Target(_CONSTANTS, "RAY_SERVE_COLLECT_AUTOSCALING_METRICS_ON_HANDLE"),
    Positional(
        f"{_PRIVATE}.request_router.common", "PendingRequest", ("args", "kwargs", "metadata")
    ),
    having(f"{_PRIVATE}.request_router.common", "PendingRequest", "resolved"),
    Target(f"{_PRIVATE}.tracing_utils", "is_tracing_enabled"),
    having(ROUTER, "SingletonThreadRouter", "_asyncio_router"),
    having(
        ROUTER,
        "AsyncioRouter",
        "_deployment_available _objref_resolution_latency_ms _process_finished_request",
    ),
)

PROXY_MESSAGES = (
    Piece(RESPONSES, "ProxyResponseGenerator"),
    having(
        RESPONSES,
        "ProxyResponseGenerator",
        "_disconnected_task _response _start_time_s _timeout_s",
    ),
    having(HANDLE, "DeploymentResponseGenerator", "_replica_result_future"),
)

REPLICA_MESSAGES = (
    *_REPLICAS,
    Piece(HTTP, "MessageQueue"),
    having(HTTP, "MessageQueue", "_new_message_event"),
)

# uvicorn's, which Ray does not pin.
_UVICORN = "uvicorn.protocols.http.httptools_impl"
DISCONNECTS = (
    *_REPLICAS,
    Piece(f"{_PRIVATE}.direct_ingress_http_util", "ASGIDIReceiveProxy"),
    Piece(_UVICORN, "RequestResponseCycle.receive"),
    having(
        _UVICORN,
        "RequestResponseCycle",
        "body disconnected flow message_event more_body waiting_for_100_continue",
    ),
)

LOG_LINES = (*_REPLICAS, having(PROXY, "GenericProxy", "proxy_request"))

SIGNATURES = (*_REPLICAS, Piece("ray._common.signature", "validate_args"))

# The other extensions.

ADMISSION = (
    *_SLOTS,
    *_REQUEST_ROUTERS,
    Piece(ROUTER, "RouterMetricsManager.wrap_request_assignment"),
    Positional(
        "ray.serve.exceptions",
        "BackPressureError.__init__",
        ("num_queued_requests", "max_queued_requests", "status_code", "retry_after_s"),
    ),
    having("ray.serve.exceptions", "BackPressureError", "_message"),
    having(HTTP, "ASGIAppReplicaWrapper", "app"),
    Target(_CONSTANTS, "SERVE_HTTP_REQUEST_TIMEOUT_S_HEADER"),
    Positional(HTTP, "parse_request_timeout_header", ("headers",)),
    having(f"{_PRIVATE}.proxy_request_response", "ASGIProxyRequest", "headers"),
    having(f"{_PRIVATE}.proxy_request_response", "gRPCProxyRequest", "ray_serve_grpc_context"),
    having(_RESULT, "ReplicaResult", "add_done_callback cancel get get_async"),
    having(PROXY, "GenericProxy", "request_timeout_s"),
    having(LOCAL, "LocalRouter", "_deployment_id _user_callable_wrapper"),
    having(REPLICA, "UserCallableWrapper", "_deployment_config _user_code_event_loop"),
    having(REPLICA, "Replica", "_grpc_options _http_options _quiescing"),
)

AUTOSCALING = (
    *_SLOTS,
    *ROUTERS,
    Piece("ray.serve.autoscaling_policy", "_apply_autoscaling_config"),
    Piece(SCALING, "DeploymentAutoscalingState.register"),
    having(SCALING, "DeploymentAutoscalingState", "_deployment_id"),
    having(
        "ray.serve.config",
        "AutoscalingContext",
        "config current_num_replicas current_time raw_metrics running_replicas "
        "target_num_replicas total_num_requests total_queued_requests",
    ),
    having(ROUTER, "RouterMetricsManager", "num_queued_requests"),
    having(REPLICA, "ReplicaMetricsManager", "_metrics_store start_metrics_pusher"),
    having(REPLICA, "Replica", "_metrics_manager"),
    having(REPLICA, "UserCallableWrapper", "event_loop"),
    having(f"{_PRIVATE}.metrics_utils", "InMemoryMetricsStore", "add_metrics_point"),
)

MODELS = (
    *_REQUESTS,
    *_REPLICAS,
    Piece(MULTIPLEX, "_ModelMultiplexWrapper"),
    having(
        MULTIPLEX,
        "_ModelMultiplexWrapper",
        "_func _model_load_tasks _push_multiplexed_replica_info",
    ),
    having("ray.serve", "context", "_get_serve_batch_request_context"),
    having(REPLICA, "UserCallableWrapper", "_deployment_def event_loop user_callable"),
)

# The checker reads these too.
SCHEMA = (Target(f"{_PRIVATE}.utils", "validate_route_prefix"),)

# These belong to no extension, and are checked when they are first needed.
MAPS = (
    having(HANDLE, "DeploymentHandle", "_router handle_options"),
    having(HANDLE, "DeploymentResponse", "_fetch_future_result_async"),
    having(ROUTER, "SingletonThreadRouter", "_asyncio_router"),
    having(ROUTER, "AsyncioRouter", "_metrics_manager _request_router"),
    having(ROUTER, "RouterMetricsManager", "_deployment_config"),
)
BUILDER = (
    Target("ray._common.utils", "import_attr"),
    Target(f"{_PRIVATE}.api", "call_user_app_builder_with_args_if_necessary"),
    Target(f"{_PRIVATE}.build_app", "build_app", ("name",)),
)
DOCTOR = (
    having(
        f"{_PRIVATE}.controller",
        "ServeController",
        "_all_running_replicas get_app_configs get_proxies list_deployments_internal "
        "list_serve_statuses get_serve_instance_details",
    ),
    having(_PRIVATE, "constants", "SERVE_CONTROLLER_NAME SERVE_NAMESPACE"),
    Target("ray._private.services", "get_ray_address_from_environment"),
    having(COMMON, "RunningReplicaInfo", "get_actor_handle is_cross_language replica_id"),
    having(COMMON, "ReplicaID", "unique_id"),
    having(REPLICA, "ReplicaActor", "_replica_impl"),
    having(REPLICA, "Replica", "_metrics_manager list_outbound_deployments"),
    having(REPLICA, "ReplicaMetricsManager", "get_num_ongoing_requests"),
    having(REPLICA, "UserCallableWrapper", "user_callable"),
)
RIG = (
    Target("ray._private.node", "Node.start_api_server"),
    Target(f"{_PRIVATE}.utils", "override_runtime_envs_except_env_vars"),
    having("ray.serve", "context", "_get_global_client"),
    having(
        f"{_PRIVATE}.client",
        "ServeControllerClient",
        "_controller deploy_applications root_url shutdown wait_for_proxies_serving",
    ),
)
