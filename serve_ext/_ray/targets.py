"""The parts of Ray that several features wrap. Each feature lists its others itself."""

from serve_ext._hooks import Target

_APP_STATE = "ray.serve._private.application_state"
_REPLICA = "ray.serve._private.replica"

# Where the app is built.
APP_BUILT = Target("ray.serve._private.build_app", "BuiltApplication.__init__", ("deployments",))
# In the controller.
YAML_APPLIED = Target(_APP_STATE, "override_deployment_info", ("override_config",))
# In every router.
REQUEST_ROUTED = Target(
    "ray.serve._private.router", "AsyncioRouter.route_and_send_request", ("pr",)
)
REQUEST_OFFERED = Target(
    "ray.serve._private.router", "RouterMetricsManager.wrap_request_assignment", ("request_meta",)
)
# In the replica. Never hook ReplicaActor: the controller copies that class for every app.
REPLICA_STARTED = Target(_REPLICA, "Replica.initialize")
REPLICA_ADMITS = Target(_REPLICA, "Replica._can_accept_request", ("request_metadata",))
REPLICA_COUNTS = Target(_REPLICA, "Replica.get_num_ongoing_requests")
REPLICA_UNPACKS = Target(_REPLICA, "Replica._unpack_proxy_args", ("request_metadata",))
REPLICA_RESERVES = Target(_REPLICA, "Replica.reserve_slot", ("request_metadata", "slot_token"))
REPLICA_RECONFIGURED = Target(_REPLICA, "Replica.reconfigure", ("deployment_config",))


def having(module: str, path: str, fields: str) -> Target:
    """A class that we do not wrap, with the fields that we read, separated by spaces."""
    return Target(module, path, fields=tuple(fields.split()))
