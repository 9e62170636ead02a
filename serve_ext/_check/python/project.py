"""The Python files that one run of the checker has met, and the apps that they define."""

import ast
import os
import warnings
from collections.abc import Iterator
from functools import partial
from importlib.util import decode_source
from pathlib import Path

from serve_ext._check.python.model import App, Deployment, Made, Module
from serve_ext._check.python.names import Names
from serve_ext._check.source import MAX_PYTHON_BYTES, Source, too_large, unreadable
from serve_ext._check.tree import Node
from serve_ext._core.finding import Finding


class Project:
    """Reads each file once, and follows imports to the files beside it or under `app_dir`."""

    def __init__(self, app_dir: str) -> None:
        self._app_dir = app_dir
        self._modules: dict[str, Module] = {}
        # Those that a config has been laid over, which is how they will run.
        self._configured: set[App] = set()

    def module(self, path: str) -> Module:
        real = os.path.realpath(path)
        if real not in self._modules:
            # First, as files may import each other.
            module = self._modules[real] = Module()
            try:
                self._read(path, module)
            except OSError as error:
                module.findings = [unreadable(path, error)]
            except (SyntaxError, ValueError) as error:
                line, column = getattr(error, "lineno", 1) or 1, getattr(error, "offset", 1) or 1
                message = (
                    f"This Python cannot read it: {getattr(error, 'msg', error)}. Fix it here."
                )
                finding = Finding("invalid-python", message, file=path)
                module.findings = [finding._replace(line=line, column=max(1, column))]
            except (RecursionError, MemoryError):
                message = "Its expressions or imports nest too deeply to follow. Flatten them."
                module.findings = [Finding("too-large", message, file=path)]
        return self._modules[real]

    def with_config(
        self, source: Source, application: Node, roots: list[str]
    ) -> tuple[list[Module], list[Finding]]:
        """The files behind a config's application, and what is wrong with the two together."""
        path = application.get("import_path")
        dotted = (path and path.text) or ""
        module, name = self._find(dotted.replace(":", "."), roots)
        if not module:
            return [], []
        if path and isinstance(module.made.get(name), Deployment):
            message = (
                f"{dotted:.80} is a deployment and not an application, so the deploy fails. "
                f"Write app = {name:.80}.bind() in the code, and name that."
            )
            found = source.located(Finding("invalid-value", message, offset=path.offset))
            return module.with_its_imports(), [found] if found else []
        if not isinstance(app := module.made.get(name), App):
            return module.with_its_imports(), []
        self._configured.add(app)
        return module.with_its_imports(), _judged(app, module.has_plugin(), (source, application))

    def without_config(self, modules: list[Module]) -> Iterator[tuple[Module, Finding]]:
        """Call this last: a deployment is judged alone only if no file that was read binds it."""
        apps = [app for module in self._modules.values() for app in module.apps]
        bound, called, pending = set(), set[object](), list(apps)
        while pending:
            bound.add((app := pending.pop()).deployment.origin)
            pending += [each for each in app.callees if each not in called]
            called.update(app.callees)
        for module in modules:
            own = [app for app in module.apps if app not in called and app not in self._configured]
            own += [App(each) for each in module.deployments if each.origin not in bound]
            for app in own:
                yield from ((module, each) for each in _judged(app, module.has_plugin()))

    def _read(self, path: str, module: Module) -> None:
        with open(path, "rb") as file:
            data = file.read(MAX_PYTHON_BYTES + 1)
        if len(data) > MAX_PYTHON_BYTES:
            module.findings = [too_large(path, MAX_PYTHON_BYTES)]
            return
        source = Source(path, decode_source(data))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source.text)
        root, package = _root_and_package(path)
        names, roots = Names(tree, package), [root, self._app_dir, os.path.dirname(path)]
        tops = {name.partition(".")[0] for name in names.imports}
        module.imports_plugin = "serve_ext" in tops
        found = (self._find(f"{name}.", roots)[0] for name in sorted(names.imports))
        module.imports = [each for each in found if each]
        imports_serve = tops & {"ray", "serve_ext"} and "serve" in source.text
        module.uses_serve = bool(imports_serve) or any(each.made for each in module.imports)
        if module.uses_serve:
            # Here, as it imports Ray.
            from serve_ext._check.python.deployments import understand

            imported, is_own = partial(self._imported, roots), partial(self._is_own, roots)
            understand(source, names, imported, is_own, module)

    def _imported(self, roots: list[str], dotted: str) -> Made:
        module, name = self._find(dotted, roots)
        return module.made.get(name) if module else None

    def _is_own(self, roots: list[str], dotted: str) -> bool:
        return self._find(dotted, roots)[0] is not None

    def _find(self, dotted: str, roots: list[str]) -> tuple[Module | None, str]:
        """The file that has the longest start of the dotted name, and the rest of that name."""
        parts = dotted.split(".")
        if parts[0] not in ("ray", "serve_ext") and all(map(str.isidentifier, parts[:-1])):
            for count in range(len(parts) - 1, 0, -1):
                for root in roots:
                    stem = os.path.normpath(os.path.join(root, *parts[:count]))
                    for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                        if os.path.isfile(path):
                            return self.module(path), ".".join(parts[count:])
        return None, ""


def _root_and_package(path: str) -> tuple[str, str]:
    folder, package = Path(path).parent, list[str]()
    while (folder / "__init__.py").is_file() and folder.resolve().name:
        package.insert(0, folder.resolve().name)
        folder /= ".."
    return os.path.normpath(folder), ".".join(package)


def _judged(app: App, has_plugin: bool, config: tuple[Source, Node] | None = None) -> list[Finding]:
    from serve_ext._check.python.judge import judge

    located = (
        spot.source.located(finding._replace(offset=spot.offset))
        for spot, finding in judge(app, has_plugin, config)
    )
    return list(filter(None, located))
