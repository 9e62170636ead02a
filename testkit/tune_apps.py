"""Apps for `serve-ext tune`, which imports them by name. Each is built with no arguments."""

from testkit import apps


def flat(_):
    """A batch costs little more than one item."""
    return apps.batched(lambda items: 0.08 + 0.002 * len(items), size=10)


def steep(_):
    return apps.batched(lambda items: 0.01 + 0.008 * len(items), size=10)


def cliff(_):
    """Above 12 items it no longer fits in a cache."""
    return apps.batched(lambda items: 0.03 + (0.004 if len(items) <= 12 else 0.009) * len(items))


def slow(_):
    return apps.batched(lambda items: 0.04 + 0.02 * len(items))


def slower(_):
    """Several replicas of it need less load than 2 cores can send."""
    return apps.batched(lambda items: 0.08 + 0.04 * len(items))


def two_stages(_):
    return apps.behind_ingress(slow(_))


def minilm(_):
    from examples import minilm

    return minilm.app(minilm.download())
