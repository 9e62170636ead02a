"""How soon a user's router may be called again for the same request. A call may be costly."""

MOST_DOUBLINGS = 30


def gap_s(round_trip_s: float, repeats: int, offered: int, longest_s: float) -> float:
    """Exponential backoff, from the probe that stock Ray makes between two calls.

    `repeats` counts the replicas that the router has offered again since its last new one, and
    `offered` the different ones. So a router that goes through its replicas is not held up, and
    one that insists is soon left alone.
    """
    doublings = min(repeats / (offered or 1), MOST_DOUBLINGS)
    return min(round_trip_s * (2.0**doublings - 1), longest_s)
