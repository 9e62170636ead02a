"""The parts of Ray that propagation wraps or reads. All are checked before any is wrapped."""

from serve_ext._ray.targets import having
from serve_ext.extension import Target

_CONFIG = "ray.serve._private.config"

DEPLOYMENT_MADE = Target(
    "ray.serve.deployment", "Deployment.__init__", ("deployment_config", "replica_config")
)
CONFIG_TO_PROTO = Target(_CONFIG, "DeploymentConfig.to_proto")
INFO_MADE = Target(
    "ray.serve._private.deployment_info", "DeploymentInfo.__init__", ("deployment_config",)
)
METADATA_COPIED = Target("ray.serve._private.router", "replace")
MARK_INTERNALS = (
    Target(_CONFIG, "DeploymentConfig", ("user_configured_option_names", "request_router_config")),
    Target(_CONFIG, "ReplicaConfig.__init__", ("serialized_deployment_def",)),
    having(_CONFIG, "DeploymentConfig", "needs_pickle"),
    having(_CONFIG, "ReplicaConfig", "serialized_deployment_def"),
    having("ray.serve.deployment", "Deployment", "_deployment_config _replica_config"),
    having("ray.serve._private.build_app", "BuiltApplication", "name deployments"),
    having("ray.serve._private.deployment_info", "DeploymentInfo", "deployment_config"),
    having("ray._private.worker", "Worker", "mode"),
)
