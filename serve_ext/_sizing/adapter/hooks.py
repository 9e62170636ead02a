"""Sizing's hooks. They are part of the `batching` extension, so one switch turns off both."""

from serve_ext._ray.targets import REPLICA_RECONFIGURED, REPLICA_STARTED, YAML_APPLIED, having
from serve_ext._sizing.adapter import app_limits
from serve_ext._sizing.adapter.replica import replica
from serve_ext.extension import APP_BUILT, Hook, Target

_CONTEXT = "ray.serve.context"
_REPLICA = "ray.serve._private.replica"
_USER_CODE_WRAPPED = Target(
    _REPLICA, "UserCallableWrapper.__init__", ("local_testing_mode", "deployment_config")
)

HOOKS = (
    Hook(APP_BUILT, app_limits.size_app),
    Hook(YAML_APPLIED, app_limits.size_under_yaml),
    Hook(REPLICA_STARTED, replica.start),
    Hook(REPLICA_RECONFIGURED, replica.reconfigure),
    Hook(_USER_CODE_WRAPPED, replica.start_locally),
)
NEEDS = (
    Target(_CONTEXT, "_get_internal_replica_context"),
    having(_CONTEXT, "ReplicaContext", "_deployment_config deployment"),
    having(_REPLICA, "Replica", "_deployment_config _user_callable_wrapper"),
    having(_REPLICA, "UserCallableWrapper", "_deployment_def _user_code_event_loop"),
    having("ray.dag.py_obj_scanner", "_PyObjScanner", "clear find_nodes"),
)
