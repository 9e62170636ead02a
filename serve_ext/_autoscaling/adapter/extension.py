"""The `autoscaling` extension: it measures load and capacity, and scales on them if asked to."""

from serve_ext._autoscaling.adapter import config, controller, replica, router
from serve_ext._ray.targets import (
    REPLICA_ADMITS,
    REPLICA_RECONFIGURED,
    REPLICA_STARTED,
    REQUEST_OFFERED,
    YAML_APPLIED,
    having,
)
from serve_ext.extension import Extension, Hook, Target, after

_REPLICA = "ray.serve._private.replica"
_STATE = "ray.serve._private.autoscaling_state"
_METRICS = "ReplicaMetricsManager"

EXTENSION = Extension(
    hooks=(
        Hook(
            Target(
                "ray.serve._private.client",
                "ServeControllerClient.deploy_applications",
                ("built_apps",),
            ),
            config.check_run,
        ),
        Hook(YAML_APPLIED, config.check_yaml),
        Hook(Target(_STATE, "DeploymentAutoscalingState.register", ("info",)), controller.register),
        Hook(Target(_STATE, "_apply_autoscaling_config"), controller.choose_policy),
        Hook(REQUEST_OFFERED, router.offer),
        Hook(REPLICA_STARTED, replica.configure),
        Hook(REPLICA_RECONFIGURED, replica.configure),
        Hook(REPLICA_ADMITS, replica.hear),
        Hook(
            Target(_REPLICA, f"{_METRICS}.inc_num_ongoing_requests", ("request_metadata",)),
            replica.begin,
        ),
        after(Target(_REPLICA, f"{_METRICS}.dec_num_ongoing_requests"), replica.end),
        Hook(Target(_REPLICA, f"{_METRICS}._add_autoscaling_metrics_point_async"), replica.record),
    ),
    needs=(
        having(_STATE, "DeploymentAutoscalingState", "_deployment_id"),
        having(
            "ray.serve.config",
            "AutoscalingContext",
            "config current_num_replicas current_time raw_metrics running_replicas "
            "target_num_replicas total_num_requests total_queued_requests",
        ),
        having(_REPLICA, _METRICS, "_metrics_store start_metrics_pusher"),
        having(
            _REPLICA,
            "Replica",
            "_deployment_config _deployment_id _metrics_manager _semaphore max_ongoing_requests",
        ),
        having(
            "ray.serve._private.router", "RouterMetricsManager", "_deployment_config _deployment_id"
        ),
    ),
    requires=("propagation",),
    on_deactivate=replica.close,
)
