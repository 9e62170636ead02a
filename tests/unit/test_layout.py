"""The rules of the code's shape that import-linter cannot see."""

import ast
import re
from collections import Counter
from importlib.metadata import entry_points, version
from pathlib import Path

import serve_ext
from serve_ext._core.protocol import TOKEN
from serve_ext._hooks import InnerHook
from serve_ext._ray import names, targets

PACKAGE = Path(serve_ext.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
EXTENSIONS = [point.load() for point in entry_points(group="serve_ext.extensions")]
PARTS = [part for extension in EXTENSIONS for part in (extension, *extension.parts)]
HOOKS = {hook for part in PARTS for hook in part.hooks}
TARGETS = {
    *(hook.target for hook in HOOKS),
    *(target for part in PARTS for target in part.needs),
    *targets.MAPS,
    *targets.BUILDER,
    *targets.DOCTOR,
    *targets.RIG,
}
# Python's and FastAPI's own, and arguments of Ray's models that the checker only offers.
NOT_RAYS = {
    *("_asdict", "_fields", "_replace", "_initializing", "_log_destroy_pending"),
    *("_IncludedRouter", "_PORT", "_serve_cls"),
    *("_get_running_loop", "_callbacks", "_fut_waiter", "_children"),
    *("_serialized", "_serialized_policy_def", "_serialized_request_router_cls"),
}


def nodes(kind):
    return [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, kind)]


def declared(target):
    return {*target.module.split("."), *target.path.split("."), *target.names, *target.fields}


def test_every_private_attribute_of_rays_that_we_use_is_a_target():
    used = {node.attr for node in nodes(ast.Attribute) if ast.unparse(node.value) != "self"}
    used |= {node.value for node in nodes(ast.Constant) if isinstance(node.value, str)}
    private = {name for name in used if re.fullmatch(r"_(?!serve_ext)[a-zA-Z]\w+", name)}
    # Ours, read from another object of the same class, and the stored names.
    ours = {"_blocked_since", "_manager", "_imported_by_loader", "_set_concurrency"}
    ours |= {"_decorators", "_registry", "_request", "_map", "_options"}
    # It is used only where Ray has it.
    ours |= {"_on_ready"}
    for target in TARGETS:
        target.resolve()
    assert private - set().union(*map(declared, TARGETS)) - NOT_RAYS - ours == set()


def internal_imports(tree):
    return {
        (node.module, name.name)
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        and re.match(r"ray\b.*\._", f"{node.module}.{node.names[0].name}")
        for name in node.names
    }


def test_no_hook_imports_one_of_rays_internals_itself():
    """One that Ray renames would otherwise turn every extension off."""
    importers = {path for path, tree in TREES.items() if internal_imports(tree)}
    assert {path for path in importers if "commands" not in path.parts} == set()


def test_every_name_that_we_import_from_rays_internals_is_a_target():
    imported = {(module, name) for name, module in names.MODULES.items()}
    imported = imported.union(*map(internal_imports, TREES.values()))
    missing = {
        (module, name)
        for module, name in imported
        if not any({*module.split("."), name} <= declared(each) for each in TARGETS)
    }
    assert missing == set()


def test_only_the_ray_package_names_rays_internals():
    """import-linter does not see names in strings."""
    outside = [path for path in TREES if "_ray" not in path.parts]
    assert [path for path in outside if "ray.serve._private" in ast.unparse(TREES[path])] == []


def test_each_of_rays_functions_has_one_wrapper():
    wrapped = Counter((h.target.module, h.target.path, isinstance(h, InnerHook)) for h in HOOKS)
    assert max(wrapped.values()) == 1


def test_wrappers_pass_on_arguments_that_they_do_not_know():
    calls = [
        node
        for node in nodes(ast.Call)
        if "wrapped" in (ast.unparse(node.func), *map(ast.unparse, node.args[:1]))
        and ast.unparse(node.func) != "super().__init__"
    ]
    assert len(calls) > 50
    assert [ast.unparse(c) for c in calls if not ast.unparse(c).endswith("*args, **kwargs)")] == []


def test_each_release_has_a_token_of_its_own():
    assert TOKEN.endswith(f":{version('serve-ext')}")


def test_every_class_says_what_it_is():
    assert [node.name for node in nodes(ast.ClassDef) if not ast.get_docstring(node)] == []


def test_the_unit_tests_mirror_the_package():
    def folders(root):
        return {path.parent.name.lstrip("_") for path in root.glob("*/__init__.py")}

    assert folders(Path(__file__).parent) == folders(PACKAGE)
