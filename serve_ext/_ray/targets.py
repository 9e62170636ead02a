"""Every part of Ray that an extension wraps or leans on. All are checked before any is wrapped."""

from serve_ext._hooks import Target

_APP_STATE = "ray.serve._private.application_state"
_BATCHING = "ray.serve.batching"
_COMMON = "ray.serve._private.common"
_CONFIG = "ray.serve._private.config"
_CONTEXT = "ray.serve.context"
_PROXY = "ray.serve._private.proxy"
_REPLICA = "ray.serve._private.replica"
_REQUEST_ROUTER = "ray.serve._private.request_router.request_router"
_ROUTER = "ray.serve._private.router"
_RUNNING_REPLICA = "ray.serve._private.request_router.replica_wrapper"


def _having(module: str, path: str, fields: str) -> Target:
    return Target(module, path, fields=tuple(fields.split()))


# Where the app is built.
APP_BUILT = Target("ray.serve._private.build_app", "BuiltApplication.__init__", ("deployments",))
DEPLOYMENT_MADE = Target(
    "ray.serve.deployment", "Deployment.__init__", ("deployment_config", "replica_config")
)
CONFIG_TO_PROTO = Target(_CONFIG, "DeploymentConfig.to_proto")
CONFIG_ASSIGNED = Target(_CONFIG, "DeploymentConfig.__setattr__")
SECTIONS_MADE = tuple(
    Target("ray.serve.config", f"{model}.__init__")
    for model in ("AutoscalingConfig", "RequestRouterConfig", "GangSchedulingConfig")
)
MARK_INTERNALS = (
    Target(_CONFIG, "DeploymentConfig", ("user_configured_option_names", "request_router_config")),
    Target(_CONFIG, "ReplicaConfig.__init__", ("serialized_deployment_def",)),
    _having(_CONFIG, "DeploymentConfig", "needs_pickle"),
    _having(_CONFIG, "ReplicaConfig", "serialized_deployment_def"),
    _having("ray.serve.deployment", "Deployment", "_deployment_config _replica_config"),
    _having("ray.serve._private.build_app", "BuiltApplication", "name deployments"),
    _having("ray.serve._private.deployment_info", "DeploymentInfo", "deployment_config"),
    _having("ray._private.worker", "Worker", "mode"),
)

# In the controller.
INFO_MADE = Target(
    "ray.serve._private.deployment_info", "DeploymentInfo.__init__", ("deployment_config",)
)
YAML_APPLIED = Target(_APP_STATE, "override_deployment_info", ("override_config",))

# In every router.
REQUEST_ROUTER = Target(_ROUTER, "AsyncioRouter.request_router")
ROUTER_CONFIGURED = Target(
    _ROUTER, "AsyncioRouter.update_deployment_config", ("deployment_config",)
)
ROUTER_INTERNALS = (
    *(
        Target(_REQUEST_ROUTER, f"RequestRouter.{name}", parameters)
        for name, parameters in {
            "_backoff": ("attempt",),
            "_choose_replica_for_request": ("pending_request", "is_retry"),
            "_compute_backoff_s": ("attempt",),
            "_probe_queue_lens": ("replicas",),
            "_select_from_candidate_replicas": ("candidates",),
            "_update_running_replicas": ("running_replicas",),
            "choose_replicas": ("pending_request",),
            "decrement_queue_len_cache": ("replica_id",),
            "num_pending_requests": (),
            "on_new_queue_len_info": ("replica_id", "num_ongoing_requests"),
            "on_replica_actor_died": ("replica_id",),
            "on_replica_actor_unavailable": ("replica_id",),
            "on_request_completed": ("replica_id",),
            "on_send_request": ("replica_id",),
            "update_replicas": ("replicas",),
        }.items()
    ),
    Target(_RUNNING_REPLICA, "RunningReplica.get_queue_len", ("deadline_s",)),
    Target(_REPLICA, "ReplicaActor.reserve_slot", ("request_metadata", "slot_token")),
    _having(
        _REQUEST_ROUTER,
        "RequestRouter",
        "_deployment_id _pending_requests_to_fulfill _replicas_list _use_replica_queue_len_cache "
        "curr_replicas max_queue_len_response_deadline_s queue_len_response_deadline_s",
    ),
    _having(_REQUEST_ROUTER, "LocalityMixin", "apply_locality_routing"),
    _having(_REQUEST_ROUTER, "MultiplexMixin", "apply_multiplex_routing"),
    _having(_REQUEST_ROUTER, "PendingRequest", "args created_at future metadata"),
    _having(
        _ROUTER,
        "AsyncioRouter",
        "_event_loop _metrics_manager _request_router _request_router_kwargs _running_replicas "
        "_self_actor_id deployment_id",
    ),
    _having(_ROUTER, "RouterMetricsManager", "_deployment_config wrap_request_assignment"),
    _having(
        _RUNNING_REPLICA,
        "RunningReplica",
        "_actor_handle is_cross_language max_ongoing_requests replica_id",
    ),
    _having(
        _COMMON, "RequestMetadata", "_by_reference internal_request_id is_grpc_request is_streaming"
    ),
    _having(_COMMON, "gRPCStreamingRequest", "session_id"),
    _having(_PROXY, "HTTPProxy", "asgi_receive_queues"),
    _having(_PROXY, "gRPCProxy", "_streaming_sessions"),
)

# In the proxy.
BODY_FETCHED = Target(_PROXY, "HTTPProxy.receive_asgi_messages", ("request_metadata",))
MESSAGE_FETCHED = Target(_PROXY, "gRPCProxy.receive_grpc_messages", ("session_id",))

# In the replica. Never hook ReplicaActor: the controller copies that class for every app.
REPLICA_STARTED = Target(_REPLICA, "Replica.initialize")
REPLICA_RECONFIGURED = Target(_REPLICA, "Replica.reconfigure", ("deployment_config",))
REPLICA_ADMITS = Target(_REPLICA, "Replica._can_accept_request", ("request_metadata",))
REPLICA_COUNTS = Target(_REPLICA, "Replica.get_num_ongoing_requests")
REPLICA_RESERVES = Target(_REPLICA, "Replica.reserve_slot", ("request_metadata", "slot_token"))
LINE_INTERNALS = (
    _having("ray.serve._private.utils", "Semaphore", "_value release"),
    _having(_REPLICA, "Replica", "_deployment_config _quiescing _semaphore max_ongoing_requests"),
)
USER_CODE_WRAPPED = Target(
    _REPLICA, "UserCallableWrapper.__init__", ("local_testing_mode", "deployment_config")
)
BATCH_QUEUE = Target(_BATCHING, "_LazyBatchQueueWrapper.queue")
# Not the setters themselves: wrapping those makes the user's class unpicklable.
BATCH_SETTING_CHANGED = Target(_BATCHING, "_LazyBatchQueueWrapper.__setattr__")
BATCH_PICKLED = Target(_BATCHING, "_LazyBatchQueueWrapper.__reduce_ex__")
BATCH_INTERNALS = (
    Target(
        _BATCHING,
        "_LazyBatchQueueWrapper.__init__",
        (
            "max_batch_size",
            "batch_wait_timeout_s",
            "max_concurrent_batches",
            "handle_batch_func",
            "batch_size_fn",
        ),
    ),
    Target(
        _BATCHING,
        "_SingleRequest",
        ("self_arg", "flattened_args", "future", "request_context", "trace_context"),
    ),
    Target(_BATCHING, "_GeneratorResult", ("result", "next_future")),
    Target(_CONTEXT, "_RequestContext", ("multiplexed_model_id", "_internal_request_id")),
    Target(_CONTEXT, "_get_internal_replica_context"),
    Target(_CONTEXT, "_set_batch_request_context"),
    _having(_CONTEXT, "ReplicaContext", "_deployment_config deployment"),
    _having(
        _BATCHING,
        "_LazyBatchQueueWrapper",
        "batch_size_fn batch_wait_timeout_s handle_batch_func max_batch_size "
        "max_concurrent_batches set_max_batch_size",
    ),
    _having(_REPLICA, "Replica", "_deployment_config _user_callable_wrapper"),
    _having(_REPLICA, "UserCallableWrapper", "_deployment_def _user_code_event_loop"),
    _having("ray.dag.py_obj_scanner", "_PyObjScanner", "clear find_nodes"),
    _having(
        "ray.serve._private",
        "constants",
        "BATCH_EXECUTION_TIME_BUCKETS_MS BATCH_SIZE_BUCKETS BATCH_UTILIZATION_BUCKETS_PERCENT "
        "BATCH_WAIT_TIME_BUCKETS_MS",
    ),
)

# For the doctor, which checks them before it asks anything.
DOCTOR_INTERNALS = (
    _having(
        "ray.serve._private.controller",
        "ServeController",
        "_all_running_replicas get_app_configs get_proxies list_deployments_internal",
    ),
    _having(_COMMON, "RunningReplicaInfo", "get_actor_handle is_cross_language replica_id"),
    _having(_REPLICA, "ReplicaActor", "_replica_impl"),
    _having(_REPLICA, "Replica", "_metrics_manager list_outbound_deployments"),
    _having(_REPLICA, "UserCallableWrapper", "user_callable"),
)
