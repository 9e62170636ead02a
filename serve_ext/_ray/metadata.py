"""Carries our record of a request on Ray's metadata, as one attribute that stock Ray ignores."""

import copyreg
from typing import Any

from serve_ext import _clock
from serve_ext._core import protocol
from serve_ext._core.request import NO_TERMS, Request, Terms, asked, current, terms_in_force
from serve_ext._log import contained
from serve_ext._replica.served import Listed, Served
from serve_ext._routing.routed import Routed

_ATTRIBUTE = "_serve_ext"
# In place of a record: a router of ours has let the request take Ray's own path, with no wait.
_PASSED = "_serve_ext_passed_router"


def routed(metadata: Any) -> Routed:
    """The record of a request that this process sends."""
    request: Routed | None = vars(metadata).get(_ATTRIBUTE)
    if type(request) is not Routed:
        request = vars(metadata)[_ATTRIBUTE] = Routed()
    return request


def served(metadata: Any) -> Served:
    """The record of a request whose metadata has come from another process."""
    carried = vars(metadata).get(_ATTRIBUTE)
    if type(carried) is Served:
        return carried
    request = vars(metadata)[_ATTRIBUTE] = Served()
    if carried and carried[0] == protocol.TOKEN:
        _, request.router, request.attempt, terms, *of_its_router = carried
        request.offered, request.sent, listed, request.copies = of_its_router
        if terms:
            request.terms = Terms.received(terms, _clock.now())
        if listed:
            request.listed = Listed(*listed)
    return request


def has_request(metadata: Any) -> bool:
    return _ATTRIBUTE in vars(metadata)


def let_pass(metadata: Any) -> None:
    vars(metadata)[_PASSED] = True


def has_passed(metadata: Any) -> bool:
    return _PASSED in vars(metadata)


def _as_tuple(request: Request, of_its_router: tuple[Any, ...] = (None,) * 4) -> tuple[Any, ...]:
    """Pickles it as a plain tuple, which needs no plugin to load, with the time that is left."""
    terms = request.terms.sent(_clock.now())
    return tuple, ((protocol.TOKEN, request.router, request.attempt, terms, *of_its_router),)


def _as_sent(request: Routed) -> tuple[Any, ...]:
    now = _clock.now()
    offered = request.tally.take(now) if request.tally else None
    sent = (now - request.since, now) if request.since else None
    return _as_tuple(request, (offered, sent, request.listed, request.copies))


copyreg.pickle(Routed, _as_sent)
# A replica sends the metadata back to the proxy, to fetch the request's body.
copyreg.pickle(Served, _as_tuple)


def stamp(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Gives a call the terms that are in force. It runs in the caller's own thread."""
    metadata = wrapped(*args, **kwargs)
    if current.get() or asked.get():
        with contained("giving a call its budget"):
            if (terms := terms_in_force()) != NO_TERMS:
                routed(metadata).terms = terms
    return metadata


def copy(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """`dispatch` and `broadcast` copy metadata field by field, which would drop the attribute."""
    copied = wrapped(*args, **kwargs)
    with contained("copying a request's metadata"):
        if has_request(args[0]):
            vars(copied)[_ATTRIBUTE] = routed(args[0])
    return copied
