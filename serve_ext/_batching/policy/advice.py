"""What the log and the doctor both say."""


def blocking_advice(function: str, blocked_ms: float) -> str:
    return (
        f"{function} blocks its event loop for {blocked_ms:.0f} ms at a time, so no request can "
        f"queue meanwhile. Write it as `def {function}`, without `async`, under @serve_ext.batch: "
        "it then runs on a thread of its own."
    )
