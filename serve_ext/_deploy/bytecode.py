"""What a function's code refers to, read from its bytecode, so that no source is needed."""

import dis
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Literal, NamedTuple

_VARIABLE = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "STORE_FAST_LOAD_FAST")


class Reference(NamedTuple):
    """A name and the attributes read from it: `self.model.predict` is the local `self`, and two."""

    scope: Literal["global", "local", "import", "super"]
    name: str = ""
    attributes: tuple[str, ...] = ()


def references(code: CodeType, imported: Mapping[str, Reference] = {}) -> Iterator[Reference]:
    """Yields the names that the code refers to, its nested functions included.

    A variable that an import has bound stands for that import.
    """
    imported = dict(imported)
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    current: Reference | None = None
    module, is_from_import, in_super_call = "", False, False
    for index, (operation, value) in enumerate((step.opname, step.argval) for step in steps):
        if current and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            current = current._replace(attributes=(*current.attributes, value))
            continue
        # Python 3.13 joins two operations in one. The last name is what is on top afterwards.
        names = value if isinstance(value, tuple) else (value,)
        if current and current.scope == "import" and operation.startswith("STORE_"):
            imported[names[0]] = current
        elif current:
            yield current
        current = None
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            current = Reference("global", value)
            in_super_call |= value == "super"
        elif operation.startswith(_VARIABLE):
            yield from (imported.get(name) or Reference("local", name) for name in names[:-1])
            current = imported.get(names[-1]) or Reference("local", names[-1])
        elif operation == "IMPORT_NAME":
            level, is_from_import = steps[index - 2].argval, bool(steps[index - 1].argval)
            module = "." * level + value
            current = Reference("import", module.partition(".")[0])
        elif operation == "IMPORT_FROM":
            current = Reference("import", module, (value,) if is_from_import else ())
        elif operation == "LOAD_SUPER_ATTR":
            current, in_super_call = Reference("super", attributes=(value,)), False
        elif in_super_call and operation.startswith("CALL"):
            current, in_super_call = Reference("super"), False
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from references(constant, imported)
