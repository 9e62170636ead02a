"""The parts of Ray that routing wraps or reads. All are checked before any is wrapped."""

from serve_ext._ray.targets import having
from serve_ext.extension import Target

_COMMON = "ray.serve._private.common"
_PROXY = "ray.serve._private.proxy"
_REPLICA = "ray.serve._private.replica"
_REQUEST_ROUTER = "ray.serve._private.request_router.request_router"
_ROUTER = "ray.serve._private.router"
_RUNNING_REPLICA = "ray.serve._private.request_router.replica_wrapper"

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
            "_record_queue_wait_time": ("pending_request",),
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
    having(
        _REQUEST_ROUTER,
        "RequestRouter",
        "_deployment_id _pending_requests_to_fulfill _replicas_list _use_replica_queue_len_cache "
        "curr_replicas max_queue_len_response_deadline_s queue_len_response_deadline_s",
    ),
    having(_REQUEST_ROUTER, "LocalityMixin", "apply_locality_routing"),
    having(_REQUEST_ROUTER, "MultiplexMixin", "apply_multiplex_routing"),
    having(_REQUEST_ROUTER, "PendingRequest", "args created_at future metadata routing_context"),
    having(
        _ROUTER,
        "AsyncioRouter",
        "_event_loop _metrics_manager _request_router _request_router_kwargs _running_replicas "
        "_self_actor_id deployment_id",
    ),
    having(_ROUTER, "RouterMetricsManager", "_deployment_config wrap_request_assignment"),
    having(
        _RUNNING_REPLICA,
        "RunningReplica",
        "_actor_handle is_cross_language max_ongoing_requests replica_id",
    ),
    having(
        _COMMON, "RequestMetadata", "_by_reference internal_request_id is_grpc_request is_streaming"
    ),
    having(_COMMON, "gRPCStreamingRequest", "session_id"),
    having(_PROXY, "HTTPProxy", "asgi_receive_queues"),
    having(_PROXY, "gRPCProxy", "_streaming_sessions"),
)

# In the proxy.
BODY_FETCHED = Target(_PROXY, "HTTPProxy.receive_asgi_messages", ("request_metadata",))
MESSAGE_FETCHED = Target(_PROXY, "gRPCProxy.receive_grpc_messages", ("session_id",))

# In the replica.
WAITLIST_INTERNALS = (
    having("ray.serve._private.utils", "Semaphore", "_value _wake_up_next get_max_value"),
    having(_REPLICA, "Replica", "_deployment_config _quiescing _semaphore max_ongoing_requests"),
)
