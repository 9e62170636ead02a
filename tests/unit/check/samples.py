import textwrap

APP = "applications:\n  - name: app\n    import_path: module:app\n"
SERVICE = "kind: RayService\nspec:\n"
FAULTY = APP + (
    "    deployments:\n      - name: Model\n        autoscaling_config:\n"
    "          max_ongoing_requests: 6\n"
)
ON_CAPACITY = (
    "request_router_config: "
    "{request_router_kwargs: {serve_ext: {autoscaling: {target_utilization: 0.7}}}}"
)


def indented(text, spaces):
    return textwrap.indent(text, " " * spaces)


def deployment(settings):
    return f"{APP}    deployments:\n      - {{name: Model, {settings}}}\n"


def codes(result):
    return result[0], [each["code"] for each in result[1]]
