"""The app that is being compared: as its author wrote it, with or without the plugin."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
from ray import serve

from serve_ext._core.protocol import TOKEN
from serve_ext._ray.commands import inside
from serve_ext._ray.commands.rig import Rig


class Totals(NamedTuple):
    """What the replicas and the proxies have done since they started."""

    # By process id.
    cpu_s: dict[int, float]
    # By process id, deployment and function: the batches, and the sum of their sizes.
    batches: dict[tuple[int, str, str], tuple[int, float]]


class ComparingRig(Rig):
    """It has the app's own route, so it needs a cluster to itself."""

    def __init__(self, prefix: str) -> None:
        super().__init__(is_local=True, purpose="compare")
        self.url, self._prefix = self._client.root_url + prefix, prefix or "/"
        self._stem, self._deploys = self._name, 0

    def deploy(self, has_plugin: bool, consenting: Iterable[str] = ()) -> None:
        """Each copy starts afresh and under a new name, so no router remembers an earlier one."""
        if self._deploys:
            serve.delete(self._name)
        else:
            self._require_room({name: each.replicas for name, each in self.deployments.items()})
        self._deploys += 1
        self._name = f"{self._stem}-{self._deploys}"
        arguments = self._name, self._prefix, has_plugin, set(consenting)
        self._deploy(self._deployer.deploy_as_written.remote(*arguments))
        self._wait_for(None)

    def totals(self) -> Totals:
        """The first call starts the count of a stock replica's batches."""
        self._find_replicas()
        totals, proxies = Totals({}, {}), list(self._proxies().values())
        actors: list[tuple[str, Any]] = [("", proxy) for proxy in proxies]
        actors += [(name, each) for name, its in self._replicas.items() for each in its]
        with inside.sent_by_value():
            answers = self._inside([actor for _, actor in actors], inside.count_batches, TOKEN)
        for (name, _), answer in zip(actors, answers, strict=True):
            if answer:
                pid, functions = answer
                totals.batches.update({(pid, name, key): n for key, n in functions.items()})
                # HAProxy is a child of its proxy, as a model's workers are of their replica.
                with suppress(psutil.NoSuchProcess):
                    for each in (process := psutil.Process(pid), *process.children(recursive=True)):
                        totals.cpu_s[each.pid] = sum(each.cpu_times()[:2])
        return totals
