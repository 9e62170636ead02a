"""The options of one deployment. The same model gives their JSON Schema and what is wrong."""

import math
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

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
        """With Ray's own values where the user has set none."""
        values = {"initial_s": initial_s, "max_s": max_s, **self.model_dump(exclude_unset=True)}
        return self.model_copy(
            update={**values, "max_s": max(values["max_s"], values["initial_s"])}
        )


class BatchingSettings(_Section):
    """Whether a deployment's limit is sized and its batches are tuned."""

    auto_limit: _Flag = True
    on_conflict: Literal["warn", "error"] = Field(default="warn", description="'warn' or 'error'")
    adaptive: _FlagOrAuto = "auto"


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


class AutoscalingSettings(_Section):
    """The share of their capacity at which a deployment's replicas are held, if any."""

    target_utilization: _Share | None = Field(
        default=None, description="a number between 0 and 1, such as 0.7"
    )


class RoutingSettings(_Section):
    """Whether routers keep away from a deployment's broken replicas."""

    eject: _Flag = True


class RetrySettings(_Section):
    """How many times a request to a deployment may run."""

    attempts: int = Field(default=1, strict=True, ge=1, description="a whole number, 1 or more")


class Settings(_Section):
    """All the options of one deployment."""

    deadline: DeadlineSettings = DeadlineSettings()
    batching: BatchingSettings = BatchingSettings()
    transport: TransportSettings = TransportSettings()
    admission: AdmissionSettings = AdmissionSettings()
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

    def mended(given: Any, before: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
        kept = {key: value for key, value in given.items() if (*path, key) not in bad}
        return {key: before[key] for key in before if (*path, key) in bad} | kept

    sections = last if () in bad else mended(_without_blanks(raw), last, ())
    values = {
        name: mended(sections[name], last.get(name, {}), (name,))
        for name in SECTIONS.keys() & sections.keys()
    }
    for name, section in values.items():
        values[name] = {key: section[key] for key in SECTIONS[name].model_fields if key in section}
    return Settings.model_validate(values), found


def merged(earlier: Any, later: Any) -> Any:
    """Key by key. What is not shaped like options stands as it is, to be reported."""
    if not (isinstance(earlier, Mapping) and isinstance(later, Mapping)):
        return earlier if later is None else later
    result = dict(earlier)
    for name, section in later.items():
        if isinstance(section, Mapping) and isinstance(result.get(name), Mapping):
            result[name] = {**result[name], **section}
        elif section is not None or name not in result:
            result[name] = section
    return result


def _without_blanks(raw: Any) -> Any:
    """In YAML, a section with nothing under it is null."""
    if not isinstance(raw, Mapping):
        return {} if raw is None else raw
    return {name: each for name, each in raw.items() if each is not None or name not in SECTIONS}


def _explained(error: Any) -> Finding:
    keys, given = error["loc"][:2], reprlib.repr(error["input"])
    if error["type"] in ("extra_forbidden", "invalid_key"):
        return _stray(keys[:-1], error["input"] if error["type"] == "invalid_key" else keys[-1])
    if len(keys) == 2:
        wanted = SECTIONS[keys[0]].model_fields[keys[1]].description
    else:
        wanted = f"a mapping with: {', '.join(_keys_under(keys))}"
    return Finding("invalid-option", f"{'.'.join((KEY, *keys))} is {given}. Use {wanted}.", keys)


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
    return list(SECTIONS[path[0]].model_fields if path else SECTIONS)
