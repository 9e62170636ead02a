"""The options of one deployment. The same model gives their JSON Schema and what is wrong."""

import math
import os
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StringConstraints, ValidationError

from serve_ext._core.finding import Finding
from serve_ext._core.spelling import nearest, only_reading

# The key under `request_router_kwargs`. Users store it in their YAML.
KEY = "serve_ext"


class OptionsError(ValueError, TypeError):
    """Bad options. One error can list both wrong types and wrong values."""


# Each description completes the sentence "Use ...".
_SECONDS = "a number of seconds above 0"
_Seconds = Annotated[float, Field(strict=True, gt=0, description=_SECONDS)]
_Share = Annotated[float, Field(strict=True, gt=0, lt=1)]
# Servers give the names of headers in lower case.
_Header = Annotated[str, StringConstraints(strict=True, pattern=r"^[\w.-]+$", to_lower=True)]
_Flag = Annotated[StrictBool, Field(description="true or false")]
_FlagOrAuto = Annotated[StrictBool | Literal["auto"], Field(description="true, false or 'auto'")]


class _Section(BaseModel):
    """A mapping of options, which takes no other keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class DeadlineSettings(_Section):
    """How long a router waits for a replica's answer to a probe."""

    initial_s: _Seconds = 0.1
    multiplier: float = Field(default=2, strict=True, ge=1, description="a number of 1 or more")
    max_s: _Seconds = 1.0
    adaptive: _Flag = True

    def over(self, initial_s: float, max_s: float) -> "DeadlineSettings":
        """Returns these settings, with Ray's own values where the user has set none."""
        values = {"initial_s": initial_s, "max_s": max_s, **self.model_dump(exclude_unset=True)}
        return self.model_copy(
            update={**values, "max_s": max(values["max_s"], values["initial_s"])}
        )


class FunctionSettings(_Section):
    """What takes the place of one batched function's own settings."""

    max_batch_size: Annotated[int, Field(strict=True, ge=1)] | None = Field(
        default=None, description="a whole number, 1 or more"
    )
    batch_wait_timeout_s: Annotated[float, Field(strict=True, ge=0)] | None = Field(
        default=None, description="a number of seconds, 0 or more"
    )


class BatchingSettings(_Section):
    """Whether a deployment's limit is sized and its batches are tuned."""

    auto_limit: _FlagOrAuto = "auto"
    on_conflict: Literal["warn", "error"] = Field(default="warn", description="'warn' or 'error'")
    adaptive: _FlagOrAuto = "auto"
    functions: dict[str, FunctionSettings] = Field(
        default={}, description="a mapping from each batched function's name to its settings"
    )


class TransportSettings(_Section):
    """Whether requests to a deployment travel in bundles."""

    bundle: _FlagOrAuto = "auto"


class AdmissionSettings(_Section):
    """A deployment's budget for each request, and what it lets clients ask for."""

    timeout_s: _Seconds | None = Field(default=None, description=_SECONDS)
    shed: _Flag = False
    priority_header: Literal["lower", "any", "ignore"] = Field(
        default="lower", description="'lower', 'any' or 'ignore'"
    )
    tenant_header: _Header | None = Field(
        default=None, description="the name of a header, such as 'x-tenant'"
    )
    tenant_weights: dict[str, Annotated[float, Field(strict=True, gt=0)]] = Field(
        default={}, description="a mapping from each tenant's name to a number above 0"
    )

    @property
    def changes_terms(self) -> bool:
        return bool(self.timeout_s or self.shed or self.tenant_weights)


class ModelSettings(_Section):
    """How a deployment's multiplexed models are placed, loaded and kept."""

    place: _Flag = True
    concurrent_loads: int = Field(
        default=1, strict=True, ge=1, description="a whole number, 1 or more"
    )
    max_bytes: Annotated[float, Field(strict=True, ge=1)] | None = Field(
        default=None, description="a number of bytes, 1 or more"
    )
    preload: list[Annotated[str, Field(strict=True, min_length=1)]] = Field(
        default=[], description="a list of model ids, each a string"
    )

    @property
    def need_our_cache(self) -> bool:
        return bool(self.place or self.concurrent_loads > 1 or self.max_bytes or self.preload)


class AutoscalingSettings(_Section):
    """The share of their capacity at which a deployment's replicas are held, if any."""

    target_utilization: _Share | None = Field(
        default=None, description="a number between 0 and 1, such as 0.7"
    )


class RoutingSettings(_Section):
    """Whether routers keep away from a deployment's broken replicas."""

    eject: _FlagOrAuto = "auto"


class RetrySettings(_Section):
    """How many times a request to a deployment may run."""

    attempts: int = Field(default=1, strict=True, ge=1, description="a whole number, 1 or more")


class Settings(_Section):
    """All the options of one deployment."""

    deadline: DeadlineSettings = DeadlineSettings()
    batching: BatchingSettings = BatchingSettings()
    transport: TransportSettings = TransportSettings()
    admission: AdmissionSettings = AdmissionSettings()
    models: ModelSettings = ModelSettings()
    autoscaling: AutoscalingSettings = AutoscalingSettings()
    routing: RoutingSettings = RoutingSettings()
    retry: RetrySettings = RetrySettings()


DEFAULTS = Settings()
SECTIONS: dict[str, type[_Section]] = {name: type(section) for name, section in DEFAULTS}


def problems(raw: Any) -> Iterator[Finding]:
    """All that is wrong with a deployment's complete options."""
    initial_s = DEFAULTS.deadline.initial_s
    with suppress(KeyError, ValueError):
        initial_s = float(os.environ["RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S"])
    return problems_of_a_part(raw, initial_s)


def problems_of_a_part(raw: Any, default_initial_s: float = 0) -> Iterator[Finding]:
    """What is wrong with some options, whatever others are merged into them later."""
    found: dict[tuple[Any, ...], Finding] = {}
    try:
        Settings.model_validate(_without_blanks(raw))
    except ValidationError as error:
        # A value that fits no member of a union gives an error for each.
        found = {each.keys: each for each in map(_explained, error.errors())}
    yield from found.values()
    if not found.keys() & {(), ("deadline",), ("deadline", "initial_s"), ("deadline", "max_s")}:
        deadline = _without_blanks(raw).get("deadline", {})
        initial_s = deadline.get("initial_s", default_initial_s)
        if (max_s := deadline.get("max_s", math.inf)) < initial_s:
            message = (
                f"{KEY}.deadline.max_s ({max_s}) is below initial_s ({initial_s}). "
                "Raise max_s or lower initial_s."
            )
            yield Finding("invalid-option", message, ("deadline", "max_s"))


def refuse(found: Iterable[Finding]) -> None:
    if messages := [problem.message for problem in found]:
        raise OptionsError(" ".join(messages))


def salvage(raw: Any, last_good: Settings = DEFAULTS) -> tuple[Settings, list[Finding]]:
    """Apply all that is valid. What is unknown is skipped, and a bad value keeps its last one.

    A later release may have written these options, so one part must not spoil the others.
    """
    found = list(problems(raw))
    bad, last = {problem.keys for problem in found}, last_good.model_dump(exclude_unset=True)

    def mended(given: Any, before: Any, path: tuple[Any, ...]) -> Any:
        if path in bad or not isinstance(given, Mapping):
            return before if path in bad else given
        before = before or {}
        kept = (key for key in given if (*path, key) not in bad or key in before)
        return {key: mended(given[key], before.get(key), (*path, key)) for key in kept}

    return Settings.model_validate(mended(_without_blanks(raw), last, ())), found


def merged(earlier: Any, later: Any, depth: int = 0) -> Any:
    """Key by key. What is not shaped like options stands as it is, to be reported."""
    if not (isinstance(earlier, Mapping) and isinstance(later, Mapping)):
        # A blank section says nothing, but a null option unsets it.
        return earlier if later is None and depth < 2 else later
    return {**earlier, **{key: merged(earlier.get(key), later[key], depth + 1) for key in later}}


def unknown_functions(options: BatchingSettings, names: Collection[str]) -> Iterator[Finding]:
    """Yields a finding for each function in the options that is not among these `names`."""
    remedy = f"Use one of: {', '.join(sorted(names))}." if names else "It has none, so remove that."
    for name in options.functions:
        if name not in names:
            yield Finding(
                "invalid-option",
                f"{KEY}.batching.functions names {reprlib.repr(name)}, which is no batched "
                f"function of this deployment. {remedy}",
                ("batching", "functions", name),
            )


def _without_blanks(raw: Any) -> Any:
    """Returns the options without the empty sections, which YAML reads as null."""
    if not isinstance(raw, Mapping):
        return {} if raw is None else raw
    return {name: each for name, each in raw.items() if each is not None or name not in SECTIONS}


def _explained(error: Any) -> Finding:
    keys, given = error["loc"], error["input"]
    if error["type"] in ("extra_forbidden", "invalid_key"):
        return _stray(keys[:-1], given if error["type"] == "invalid_key" else keys[-1])
    if keys[-1:] == ("[key]",):
        where = ".".join((KEY, *keys[:-2]))
        message = f"{where} has the key {reprlib.repr(given)}. Use a name, in quotes if need be."
        return Finding("invalid-option", message, (*keys[:-2], given), is_stray_key=True)
    # Beyond an option's own key, pydantic names the member of a union.
    while keys and _held_at(keys[:-1]) is None:
        keys = keys[:-1]
    if isinstance(_held_at(keys), type):
        wanted = f"a mapping with: {', '.join(_keys_under(keys))}"
    else:
        wanted = _held_at(keys[:-1]).model_fields[keys[-1]].description
    message = f"{'.'.join((KEY, *keys))} is {reprlib.repr(given)}. Use {wanted}."
    return Finding("invalid-option", message, keys)


def _stray(path: tuple[str, ...], key: Any) -> Finding:
    where, known = ".".join((KEY, *path)), _keys_under(path)
    guess, meant = nearest(str(key), known), only_reading(str(key), known)
    hint = f"Did you mean {guess!r}? " if guess else ""
    return Finding(
        "invalid-option",
        f"{where} has no key {reprlib.repr(key)}. {hint}Valid keys: {', '.join(known)}.",
        (*path, key),
        is_stray_key=True,
        suggestion=guess,
        reading=(KEY, *path, meant) if meant else (),
    )


def _keys_under(path: tuple[str, ...]) -> list[str]:
    return list(_held_at(path).model_fields)


def _held_at(path: tuple[str, ...]) -> Any:
    """The section there, or a list of the one that each name maps to. None for a plain value."""
    held: Any = Settings
    for key in path:
        if isinstance(held, list):
            (held,) = held
        elif held:
            kind = held.model_fields[key].annotation
            if get_origin(kind) is dict and _is_a_section(get_args(kind)[1]):
                held = [get_args(kind)[1]]
            else:
                held = kind if _is_a_section(kind) else None
    return held


def _is_a_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, _Section)
