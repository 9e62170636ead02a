"""The parts of Ray that the doctor reads. It checks them before it asks anything."""

from serve_ext._ray.targets import having

_COMMON = "ray.serve._private.common"
_REPLICA = "ray.serve._private.replica"

DOCTOR_INTERNALS = (
    having(
        "ray.serve._private.controller",
        "ServeController",
        "_all_running_replicas get_app_configs get_proxies list_deployments_internal "
        "list_serve_statuses",
    ),
    having(_COMMON, "RunningReplicaInfo", "get_actor_handle is_cross_language replica_id"),
    having(_REPLICA, "ReplicaActor", "_replica_impl"),
    having(_REPLICA, "Replica", "_metrics_manager list_outbound_deployments"),
    having(_REPLICA, "UserCallableWrapper", "user_callable"),
)
