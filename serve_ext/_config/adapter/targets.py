"""The parts of Ray that this feature wraps or reads. All are checked before any is wrapped."""

from serve_ext.extension import Target

_CONFIG = "ray.serve._private.config"

CONFIG_ASSIGNED = Target(_CONFIG, "DeploymentConfig.__setattr__")
SECTIONS_MADE = tuple(
    Target("ray.serve.config", f"{model}.__init__")
    for model in ("AutoscalingConfig", "RequestRouterConfig", "GangSchedulingConfig")
)
