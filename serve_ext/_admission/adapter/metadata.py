"""Carries a request's terms on Ray's metadata. Stock Ray ignores the extra attribute."""

from typing import Any

from serve_ext._admission import scope
from serve_ext._admission.policy.terms import NO_TERMS, Terms, from_wire, to_wire
from serve_ext.extension import contained

# FROZEN: other releases read this.
_TERMS = "_serve_ext_terms"


class _Departing:
    """Pickles as a plain tuple, with the time that remains at the moment of sending."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (to_wire(self.terms, scope.clock()),)


def write(metadata: Any, terms: Terms) -> None:
    if terms == NO_TERMS:
        vars(metadata).pop(_TERMS, None)
    else:
        vars(metadata)[_TERMS] = _Departing(terms)


def read(metadata: Any) -> Terms:
    carried = vars(metadata).get(_TERMS)
    if carried is None:
        return NO_TERMS
    return carried.terms if isinstance(carried, _Departing) else from_wire(carried, scope.clock())


def stamp(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Runs in the caller's own thread, as it makes a call."""
    metadata = wrapped(*args, **kwargs)
    if caller := scope.current.get():
        with contained("giving a call its budget"):
            write(metadata, caller.terms())
    return metadata
