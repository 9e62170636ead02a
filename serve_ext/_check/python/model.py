"""What is known of a Python file, and of the deployments and apps that it makes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from serve_ext._check.python.names import UNKNOWN
from serve_ext._check.source import Source
from serve_ext._core.finding import Finding
from serve_ext._core.settings import KEY, merged
from serve_ext._deploy.limits import BatchShape
from serve_ext._deploy.reading.verdict import Verdict


class Spot(NamedTuple):
    """A place in a file, or in a config within one."""

    source: Source
    offset: int


Shapes = tuple[tuple[BatchShape, Spot], ...]


class Batches(NamedTuple):
    """What is known of a deployment's batched functions."""

    shapes: Shapes = ()
    # As they are once `reconfigure` has run, which it does only if there is a `user_config`.
    reconfigured: Shapes = ()
    is_resized: bool = False
    maps_lists: bool = False
    # None if it may have one that the file does not show.
    names: frozenset[str] | None = None


@dataclass(frozen=True)
class Deployment:
    """One deployment. Its settings have the key UNKNOWN if any other may be set as well."""

    # Its class or function.
    origin: Spot
    settings: dict[Any, Any]
    spots: dict[str, Spot] = field(default_factory=dict)
    batches: Batches = field(default_factory=Batches)
    # Reads its source, given the deployment that each argument of `bind` is. The result is None if
    # the answer lies in another file.
    read: Callable[[Any], Verdict | None] = lambda callees: None
    lacks_reconfigure: bool = False

    def _replaced(self, settings: dict[Any, Any], spots: dict[str, Spot]) -> "Deployment":
        earlier = (
            dict.fromkeys(self.settings, UNKNOWN) if UNKNOWN in settings else {**self.settings}
        )
        return replace(self, settings={**earlier, **settings}, spots={**self.spots, **spots})

    def with_settings(self, settings: dict[Any, Any], spots: dict[str, Spot]) -> "Deployment":
        """Each replaces the earlier one whole, but what `serve_ext.options` set is merged."""
        result = self._replaced(settings, spots)
        if "request_router_config" in settings and KEY in self.settings:
            earlier, later = self.settings[KEY], result.written_options()
            result.settings[KEY] = UNKNOWN if earlier is UNKNOWN else merged(earlier, later)
        return result

    def our_options(self) -> Any:
        written = UNKNOWN if UNKNOWN in self.settings else self.written_options()
        return self.settings.get(KEY, written)

    def written_options(self) -> Any:
        ours = self.settings.get("request_router_config", {})
        for key in ("request_router_kwargs", KEY):
            ours = ours.get(key, ours.get(UNKNOWN, {})) if isinstance(ours, dict) else UNKNOWN
        return ours


@dataclass(frozen=True, eq=False)
class App:
    """A bound deployment."""

    deployment: Deployment
    callees: tuple["App", ...] = ()
    # False if an argument may hold an app that we cannot see.
    is_whole: bool = True
    # The arguments of `bind` that are apps themselves, by place or by keyword. None if no `bind` is
    # known.
    arguments: Mapping[int | str, "App"] | None = None


Made = Deployment | App | None


@dataclass
class Module:
    """What is known of one file. Its syntax tree is kept only if it defines a deployment."""

    findings: list[Finding] = field(default_factory=list)
    imports_plugin: bool = False
    # The files of the project that it imports.
    imports: list["Module"] = field(default_factory=list)
    made: dict[str, Made] = field(default_factory=dict)
    deployments: list[Deployment] = field(default_factory=list)
    # Those that no other app of the file calls.
    apps: list[App] = field(default_factory=list)
    uses_serve: bool = False

    def with_its_imports(self) -> list["Module"]:
        found = {id(self): self}
        pending = [self]
        while pending:
            new = {id(each): each for each in pending.pop().imports if id(each) not in found}
            found |= new
            pending += new.values()
        return list(found.values())

    def has_plugin(self) -> bool:
        return any(each.imports_plugin for each in self.with_its_imports())
