"""What admission reads of a deployment's config."""

from typing import Any

from ray.serve.exceptions import BackPressureError

from serve_ext._options import AdmissionOptions
from serve_ext._ray.stored_options import LastGood
from serve_ext.extension import is_marked

# On a replica, or on a router's metrics manager.
_KNOWN = "_serve_ext_admission_options"


def options_of(owner: Any) -> AdmissionOptions | None:
    """None if the app did not import the plugin."""
    config = owner._deployment_config
    options: AdmissionOptions | None
    seen, last_good, options = vars(owner).get(_KNOWN, (None, None, None))
    if seen is not config:
        last_good, options = last_good or LastGood(), None
        if is_marked(config, "admission"):
            options = last_good.update(owner._deployment_id.name, config).admission
        vars(owner)[_KNOWN] = config, last_good, options
    return options


def backpressure(config: Any, waiting: int) -> Exception:
    """Ray's own error, with the status that the deployment has chosen for it."""
    error: Exception = BackPressureError(waiting, waiting)
    if config is not None:
        most, answer = config.max_queued_requests, config.backpressure_config
        most = waiting if most == -1 else min(most, waiting)
        error = BackPressureError(waiting, most, answer.status_code, answer.retry_after_s)
    return error
