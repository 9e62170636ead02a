"""What an extension is made of, and how one hook is checked, applied and undone."""

import dis
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import wrapt

from serve_ext._log import contained

# wrapt's convention: (wrapped, instance, args, kwargs).
Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]


class Mismatch(Exception):
    """The installed Ray is not shaped as an extension needs."""


@dataclass(frozen=True)
class Target:
    """A function, method, property or class of Ray's, and the shape that it must have.

    Attributes:
        module: The module's full name.
        path: The way to it within the module, such as "Replica.initialize".
        names: Parameters that it must take.
        fields: For a class, attributes that it or its instances must have.
    """

    module: str
    path: str
    names: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()

    def resolve(self) -> Any:
        needed = f"needs {self.module}.{self.path}"
        try:
            found = wrapt.resolve_path(self.module, self.path)[2]
        except (ImportError, AttributeError) as error:
            raise Mismatch(f"{needed}, found nothing by that name") from error
        if self.names:
            present = list(inspect.signature(found).parameters) if callable(found) else []
            if not set(self.names) <= set(present):
                raise Mismatch(f"{needed}({', '.join(self.names)}), found ({', '.join(present)})")
        if missing := [name for name in self.fields if not _has_field(found, name)]:
            raise Mismatch(f"{needed} to have {', '.join(missing)}, found nothing by that name")
        return found


@dataclass(frozen=True)
class Positional(Target):
    """A target whose `names` must be its first parameters, in order, as we pass them so."""

    def resolve(self) -> Any:
        found = super().resolve()
        present = list(inspect.signature(found).parameters) if self.names else []
        present = present[present[:1] == ["self"] :]
        if tuple(present[: len(self.names)]) != self.names:
            needed = f"{self.module}.{self.path}({', '.join(self.names)}) in that order"
            raise Mismatch(f"needs {needed}, found ({', '.join(present)})")
        return found


def _has_field(owner: Any, name: str) -> bool:
    """No instance exists yet, so look for a declaration, or for a method that assigns it."""
    classes = getattr(owner, "__mro__", ())
    if hasattr(owner, name) or any(name in inspect.get_annotations(each) for each in classes):
        return True
    members = (inspect.unwrap(value) for each in classes for value in vars(each).values())
    return any(
        (step.opname, step.argval) == ("STORE_ATTR", name)
        for member in members
        if inspect.isfunction(member) and name in member.__code__.co_names
        for step in dis.get_instructions(member)
    )


class _WrappedProperty(wrapt.BaseObjectProxy):  # type: ignore[type-arg]
    """wrapt's function wrapper cannot intercept a property, so this does."""

    def __init__(self, wrapped: Any, wrapper: Wrapper, enabled: object) -> None:
        super().__init__(wrapped)
        self._self_wrapper = wrapper
        self._self_enabled = enabled

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if not self._self_enabled:
            return self.__wrapped__.__get__(instance, owner)
        return self._self_wrapper(self.__wrapped__.__get__, instance, (instance, owner), {})


@dataclass(frozen=True)
class Hook:
    """A target, and the function that wraps it: `wrapper(wrapped, instance, args, kwargs)`."""

    target: Target
    wrapper: Wrapper

    def apply(self) -> Callable[[], object]:
        """Wrap the target, and return what undoes that."""
        is_property = isinstance(self.target.resolve(), property)
        factory = _WrappedProperty if is_property else wrapt.FunctionWrapper
        return wrap(self.target.module, self.target.path, self.wrapper, factory)


@dataclass(frozen=True)
class InnerHook(Hook):
    """Wraps the function beneath a target's decorator, and so runs where that decorator runs it."""

    def apply(self) -> Callable[[], object]:
        decorated = inspect.unwrap(self.target.resolve(), stop=lambda each: bool(_inner_cell(each)))
        if not (cell := _inner_cell(decorated)):
            raise Mismatch(f"needs {self.target.path} to be decorated, found a plain function")
        enabled: Any = [True]
        inner = cell.cell_contents
        cell.cell_contents = ours = wrapt.FunctionWrapper(inner, self.wrapper, enabled)

        def undo() -> None:
            enabled.clear()
            if cell.cell_contents is ours:
                cell.cell_contents = inner

        return undo


def _inner_cell(function: Any) -> Any:
    """Where the innermost decorator keeps the function that it calls."""
    if type(function) is not FunctionType or not hasattr(function, "__wrapped__"):
        return None
    inner = function.__wrapped__
    cells = () if hasattr(inner, "__wrapped__") else function.__closure__ or ()
    return next((cell for cell in cells if cell.cell_contents == inner), None)


def wrap(
    owner: Any, path: str, wrapper: Wrapper, factory: Any = wrapt.FunctionWrapper
) -> Callable[[], object]:
    """Wrap an attribute, and return what undoes that, wherever in a chain ours then sits."""
    # wrapt tests this for truth on each call, in C.
    enabled = [True]
    handle = wrapt.wrap_object(owner, path, factory, (wrapper, enabled))

    def undo() -> None:
        # Bound methods and other people's closures may outlive the unwrapping.
        enabled.clear()
        with suppress(wrapt.WrapperNotOutermostError):
            wrapt.unwrap_object(owner, path, handle, missing_ok=True)

    return undo


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str) -> Any:
    """One argument of a wrapped call, whether it came by position or by keyword."""
    return args[position] if position < len(args) else kwargs[name]


def with_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, value: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same arguments, with that one replaced."""
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}


def after(target: Target, action: Callable[[Any], None]) -> Hook:
    """A hook that calls `action(instance)` when a plain method returns, and contains its faults."""

    def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        with contained(f"following {target.path}"):
            action(instance)
        return result

    return Hook(target, wrapper)


@dataclass(frozen=True)
class Part:
    """Some of an extension's hooks, which can step aside while the rest keep working.

    Attributes:
        name: What the log calls it.
        cost: A sentence that says what users lose without it.
        requires: The names of earlier parts of the same extension that must be on.
    """

    name: str
    cost: str
    hooks: tuple[Hook, ...] = ()
    needs: tuple[Target, ...] = ()
    requires: tuple[str, ...] = ()


@dataclass(frozen=True)
class Extension:
    """Hooks that are applied together or not at all.

    Attributes:
        needs: What the hooks use without wrapping it. These are checked too.
        requires: The names of extensions that must be active first.
        on_deactivate: Lets go of live objects once the hooks are gone.
        remark: Added to the reason that `status()` gives while it is active.
        cost: A sentence for the log that says what users lose if it cannot be applied.
    """

    hooks: tuple[Hook, ...]
    needs: tuple[Target, ...] = ()
    requires: tuple[str, ...] = ()
    on_deactivate: Callable[[], None] | None = None
    remark: str = ""
    cost: str = ""
    # Only the built-in extensions have these.
    parts: tuple[Part, ...] = ()
