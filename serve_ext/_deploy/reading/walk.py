"""One request's walk through a handler, and the rules that hold wherever it waits."""

import ast
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from serve_ext._deploy.obstacle import Obstacle
from serve_ext._deploy.reading.code import Code, Function, NotPlain, quoted
from serve_ext._deploy.reading.state import Hold, Kind, State, Value

BATCH, CALL, BODY, YIELD = "its batch", "its call", "reading the body", "a `yield`"


@dataclass(eq=False)
class Frame:
    """One call of a function. Its locals are kept in the state, under this and their names."""

    function: Function
    # For a nested function: the call of the one that defined it.
    outer: "Frame | None" = None
    returns: list[tuple[State, Value]] = field(default_factory=list)


class Walk:
    """Where the reading of one entry point has got to."""

    def __init__(self, code: Code) -> None:
        self.code, self.state = code, State()
        self.frames: list[Frame] = []
        # The deployments that it waits for, each with the obstacle that it is if it does not batch.
        self.callees: dict[str, Obstacle] = {}
        # For each block that may be left half way: the states in which that can happen.
        self._trails: list[list[State]] = []
        # What encloses this point and may enclose no wait: where it is, and what to say of it.
        self._forbidding: list[tuple[Function, ast.AST, str]] = []
        # What was held while a body was read, and is allowed only if it becomes a batch's argument.
        self._pending: dict[Hold, NotPlain] = {}
        self._weighed: set[Hold] = set()

    @property
    def function(self) -> Function:
        return self.frames[-1].function

    def made_by(self, node: ast.AST, whole: frozenset[Hold] = frozenset()) -> Value:
        return Value(Kind.DATA, frozenset([Hold(node, self.function, whole)]))

    # Locals and members.

    def key_of(self, name: str) -> Hashable | None:
        """The key under which the state keeps a local, or None if the name is not a local."""
        frame: Frame | None = self.frames[-1]
        while frame and name not in frame.function.local_names:
            frame = frame.outer
        return (frame, name) if frame and name != frame.function.receiver else None

    def use(self, members: set[str]) -> None:
        self.state.used |= members

    def change(self, members: set[str], node: ast.AST) -> None:
        """A count or a lock is held by using a member before a wait and changing it afterwards."""
        if paired := members & self.state.used_before_a_wait:
            raise self.function.refusal(
                node, f"uses `{min(paired)}` before a wait and changes it afterwards"
            )

    # Blocks.

    @contextmanager
    def forbidding(self, node: ast.AST, what: str) -> Iterator[None]:
        """No wait may happen inside. `what` has a `{}` for the wait."""
        self._forbidding.append((self.function, node, what))
        yield
        self._forbidding.pop()

    @contextmanager
    def trail(self) -> Iterator[list[State]]:
        """Collects each state in which an exception, `break` or `continue` may leave the block."""
        self._trails.append(states := [self.state.copy()])
        yield states
        self._trails.pop()

    def mark(self) -> None:
        for states in self._trails:
            states.append(self.state.copy())

    # Waits.

    def wait(self, cause: str, arguments: frozenset[Hold] = frozenset()) -> None:
        """The request waits here, and others run meanwhile."""
        state = self.state
        if self._forbidding:
            function, node, what = self._forbidding[0]
            raise function.refusal(node, what.replace("{}", cause))
        if state.acquired:
            raise state.acquired
        state.release(arguments)
        self._weighed |= arguments
        for key, value in state.values.items():
            for hold in sorted(value.holds, key=lambda each: getattr(each.node, "lineno", 0)):
                name = f"`{key[1]}`" if isinstance(key, tuple) else quoted(hold.node)
                refusal = hold.within.refusal(hold.node, f"holds {name} across {cause}")
                if cause != BODY:
                    raise refusal
                self._pending.setdefault(hold, refusal)
        state.used_before_a_wait = state.used
        self.mark()

    def call_downstream(self, node: ast.AST, callee: str, arguments: frozenset[Hold]) -> None:
        if self.state.has_called_downstream:
            raise self.function.refusal(node, "makes a second call to another deployment")
        refusal = self.function.refusal(node, f"waits for {callee}, which does not batch")
        self.callees.setdefault(callee, refusal.obstacle)
        self.state.has_called_downstream = True
        self.wait(CALL, arguments)

    def end(self) -> None:
        if self.state.unawaited:
            raise self.state.unawaited
        for hold, refusal in self._pending.items():
            if hold not in self._weighed and not (hold.whole and hold.whole <= self._weighed):
                raise refusal
