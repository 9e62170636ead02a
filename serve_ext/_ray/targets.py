"""Every part of Ray that an extension wraps or leans on. All are checked before any is wrapped."""

from serve_ext._hooks import Target

_APP_STATE = "ray.serve._private.application_state"
_BATCHING = "ray.serve.batching"
_CONFIG = "ray.serve._private.config"
_CONTEXT = "ray.serve.context"
_REPLICA = "ray.serve._private.replica"
_REQUEST_ROUTER = "ray.serve._private.request_router.request_router"
_ROUTER = "ray.serve._private.router"
_RUNNING_REPLICA = "ray.serve._private.request_router.replica_wrapper"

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
)

# In the proxy.
BODY_FETCHED = Target(
    "ray.serve._private.proxy", "HTTPProxy.receive_asgi_messages", ("request_metadata",)
)

# In the replica. Never hook ReplicaActor: the controller copies that class for every app.
REPLICA_STARTED = Target(_REPLICA, "Replica.initialize")
REPLICA_RECONFIGURED = Target(_REPLICA, "Replica.reconfigure", ("deployment_config",))
REPLICA_ADMITS = Target(_REPLICA, "Replica._can_accept_request", ("request_metadata",))
REPLICA_COUNTS = Target(_REPLICA, "Replica.get_num_ongoing_requests")
REPLICA_RESERVES = Target(_REPLICA, "Replica.reserve_slot", ("request_metadata", "slot_token"))
LINE_INTERNALS = (Target("ray.serve._private.utils", "Semaphore.release"),)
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
)
