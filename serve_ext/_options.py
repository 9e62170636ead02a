"""The per-deployment options: their shape, their defaults, and what is wrong with bad ones."""

import math
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from serve_ext._finding import Finding
from serve_ext._spelling import nearest, only_reading

# The key under `request_router_kwargs`. Users store it in their YAML.
KEY = "serve_ext"

_INITIAL_VARIABLE = "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S"
_MAX_VARIABLE = "RAY_SERVE_MAX_QUEUE_LENGTH_RESPONSE_DEADLINE_S"


class OptionsError(ValueError, TypeError):
    """Bad options. One error can list both wrong types and wrong values."""


@dataclass(frozen=True)
class DeadlineOptions:
    """How long a router waits for a replica's answer to a probe."""

    initial_s: float = 0.1
    multiplier: float = 2
    max_s: float = 1.0
    adaptive: bool = True


@dataclass(frozen=True)
class BatchingOptions:
    """Whether a deployment's limit is sized and its batches are tuned."""

    auto_limit: bool = True
    on_conflict: str = "warn"
    adaptive: bool | str = "auto"


@dataclass(frozen=True)
class TransportOptions:
    """Whether requests to a deployment travel in bundles."""

    bundle: bool | str = "auto"


@dataclass(frozen=True)
class AdmissionOptions:
    """A deployment's budget for each request, and what it lets clients ask for."""

    timeout_s: float | None = None
    shed: bool = False
    priority_header: str = "lower"


@dataclass(frozen=True)
class AutoscalingOptions:
    """The share of their capacity at which a deployment's replicas are held, if any."""

    target_utilization: float | None = None


@dataclass(frozen=True)
class Options:
    """All the options of one deployment."""

    deadline: DeadlineOptions = DeadlineOptions()
    batching: BatchingOptions = BatchingOptions()
    transport: TransportOptions = TransportOptions()
    admission: AdmissionOptions = AdmissionOptions()
    autoscaling: AutoscalingOptions = AutoscalingOptions()


def _problem(keys: tuple[Any, ...], message: str) -> Finding:
    return Finding("invalid-option", message, keys)


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, int | float) and not isinstance(value, bool)
    return is_real and abs(value) <= sys.float_info.max


class _Rule(NamedTuple):
    """What an option's value must be: as a test, in words, and in JSON Schema."""

    accepts: Callable[[Any], bool]
    wanted: str
    schema: dict[str, Any]

    def or_none(self) -> "_Rule":
        schema = {**self.schema, "type": [self.schema["type"], "null"]}
        return _Rule(lambda value: value is None or self.accepts(value), self.wanted, schema)


def _one_of(wanted: str, *choices: Any) -> _Rule:
    def accepts(value: Any) -> bool:
        return any(isinstance(value, type(each)) and value == each for each in choices)

    return _Rule(accepts, wanted, {"enum": list(choices)})


_SECONDS = _Rule(
    lambda value: _is_number(value) and value > 0,
    "a number of seconds above 0",
    {"type": "number", "exclusiveMinimum": 0},
)
_FLAG = _one_of("true or false", True, False)
_FLAG_OR_AUTO = _one_of("true, false or 'auto'", True, False, "auto")
_RULES: dict[str, dict[str, _Rule]] = {
    "deadline": {
        "initial_s": _SECONDS,
        "multiplier": _Rule(
            lambda value: _is_number(value) and value >= 1,
            "a number of 1 or more",
            {"type": "number", "minimum": 1},
        ),
        "max_s": _SECONDS,
        "adaptive": _FLAG,
    },
    "batching": {
        "auto_limit": _FLAG,
        "on_conflict": _one_of("'warn' or 'error'", "warn", "error"),
        "adaptive": _FLAG_OR_AUTO,
    },
    "transport": {"bundle": _FLAG_OR_AUTO},
    "admission": {
        "timeout_s": _SECONDS.or_none(),
        "shed": _FLAG,
        "priority_header": _one_of("'lower', 'any' or 'ignore'", "lower", "any", "ignore"),
    },
    "autoscaling": {
        "target_utilization": _Rule(
            lambda value: _is_number(value) and 0 < value < 1,
            "a number between 0 and 1, such as 0.7",
            {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        ).or_none(),
    },
}


def value_schemas() -> dict[str, dict[str, dict[str, Any]]]:
    """The JSON Schema of each option, by section."""
    defaults = asdict(Options())
    return {
        name: {key: {**rule.schema, "default": defaults[name][key]} for key, rule in rules.items()}
        for name, rules in _RULES.items()
    }


def parse(raw: Any, fallback: DeadlineOptions | None = None) -> Options:
    """Options from what the user wrote. Ray's variables, then `fallback`, give the defaults."""
    defaults = _deadline_defaults(fallback or DeadlineOptions())
    refuse(problems(raw, defaults))
    return _build(raw or {}, defaults)


def salvage(
    raw: Any, last_good: Options, fallback: DeadlineOptions | None = None
) -> tuple[Options, list[Finding]]:
    """Apply all that is valid. What is unknown is skipped, and a bad value keeps its last one.

    A later release may have written these options, so one part must not spoil the others.
    """
    defaults = _deadline_defaults(fallback or DeadlineOptions())
    found = list(problems(raw, defaults))
    bad = {problem.keys for problem in found}
    if () in bad:
        return last_good, found
    sections = {}
    for name, rules in _RULES.items():
        last = vars(getattr(last_good, name))
        given = last if (name,) in bad else (raw or {}).get(name) or {}
        sections[name] = {
            key: last[key] if (name, key) in bad else given[key] for key in rules if key in given
        }
    return _build(sections, defaults), found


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


def refuse(found: Iterable[Finding]) -> None:
    if messages := [problem.message for problem in found]:
        raise OptionsError(" ".join(messages))


def problems(raw: Any, defaults: DeadlineOptions | None = None) -> Iterator[Finding]:
    """All that is wrong with a deployment's complete options."""
    return _problems(raw, (defaults or _deadline_defaults(DeadlineOptions())).initial_s)


def problems_of_a_part(raw: Any) -> Iterator[Finding]:
    """What is wrong with some options, whatever others are merged into them later."""
    return _problems(raw, default_initial_s=0)


def scaling_conflict(autoscales: bool, has_own_policy: bool) -> str | None:
    """What is wrong with setting `target_utilization` on such a deployment."""
    option = f"{KEY}.autoscaling.target_utilization"
    if not autoscales:
        return (
            f"{option} is set, but the deployment does not autoscale. Give it an "
            'autoscaling_config or num_replicas="auto", or remove the option.'
        )
    if has_own_policy:
        return f"{option} is set together with an autoscaling policy of your own. Remove one."
    return None


def _build(raw: Mapping[str, Any], defaults: DeadlineOptions) -> Options:
    sections = {name: raw.get(name) or {} for name in _RULES}
    deadline = {**vars(defaults), **sections["deadline"]}
    deadline["max_s"] = max(deadline["max_s"], deadline["initial_s"])
    return Options(
        DeadlineOptions(**deadline),
        BatchingOptions(**sections["batching"]),
        TransportOptions(**sections["transport"]),
        AdmissionOptions(**sections["admission"]),
        AutoscalingOptions(**sections["autoscaling"]),
    )


def _problems(raw: Any, default_initial_s: float) -> Iterator[Finding]:
    yield from _shape_problems((), raw, _RULES)
    if not isinstance(raw, Mapping):
        return
    for section, rules in _RULES.items():
        values = raw.get(section)
        yield from _shape_problems((section,), values, rules)
        for key, (accepts, wanted, _) in rules.items():
            if isinstance(values, Mapping) and key in values and not accepts(values[key]):
                given = reprlib.repr(values[key])
                yield _problem((section, key), f"{KEY}.{section}.{key} is {given}. Use {wanted}.")
    if isinstance(deadline := raw.get("deadline"), Mapping):
        initial_s, max_s = deadline.get("initial_s", default_initial_s), deadline.get("max_s", 0)
        if _is_number(initial_s) and _is_number(max_s) and 0 < max_s < initial_s:
            yield _problem(
                ("deadline", "max_s"),
                f"{KEY}.deadline.max_s ({max_s}) is below initial_s ({initial_s}). "
                "Raise max_s or lower initial_s.",
            )


def _shape_problems(
    path: tuple[str, ...], values: Any, known: Mapping[str, Any]
) -> Iterator[Finding]:
    where, valid = ".".join((KEY, *path)), ", ".join(known)
    if isinstance(values, Mapping):
        for key in values:
            if key not in known:
                guess = nearest(str(key), known)
                hint = f"Did you mean {guess!r}? " if guess else ""
                message = f"{where} has no key {reprlib.repr(key)}. {hint}Valid keys: {valid}."
                meant = only_reading(str(key), known)
                yield _problem((*path, key), message)._replace(
                    is_stray_key=True,
                    suggestion=guess,
                    reading=(KEY, *path, meant) if meant else (),
                )
    elif values is not None:
        yield _problem(path, f"{where} is {reprlib.repr(values)}. Use a mapping with: {valid}.")


def _deadline_defaults(fallback: DeadlineOptions) -> DeadlineOptions:
    def seconds(variable: str, otherwise: float) -> float:
        try:
            value = float(os.environ[variable])
        except (KeyError, ValueError):
            return otherwise
        return value if 0 < value < math.inf else otherwise

    return DeadlineOptions(
        initial_s=seconds(_INITIAL_VARIABLE, fallback.initial_s),
        max_s=seconds(_MAX_VARIABLE, fallback.max_s),
    )
