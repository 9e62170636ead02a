"""The examples in the manual run, and its tables match the code."""

import ast
import re
from pathlib import Path

import pytest
import ray

from serve_ext._cli import main
from serve_ext._core.finding import SEVERITIES
from serve_ext._core.settings import DEFAULTS
from serve_ext._core.stats import METRICS

ROOT = Path(__file__).parents[2]
PAGES = {
    path.relative_to(ROOT).as_posix(): path
    for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))
}
REFERENCE = PAGES["docs/reference.md"].read_text()


def blocks(language):
    return [
        pytest.param(block, id=name)
        for name, path in sorted(PAGES.items())
        for block in re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.M | re.S)
    ]


@pytest.mark.parametrize("source", blocks("python"))
def test_python_examples(source, mocker):
    mocker.patch("ray.serve.api.RAY_SERVE_FORCE_LOCAL_TESTING_MODE", True)
    # What shows that an example is right is its own assertion, which must be reached.
    tree, checked = ast.parse(source), []
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Assert)):
        node.test = ast.Call(ast.Name("_checked", ast.Load()), [node.test], [])
    names = {"__name__": "example", "_checked": lambda value: checked.append(value) or value}
    exec(compile(ast.fix_missing_locations(tree), "example", "exec"), names)
    assert checked


@pytest.mark.parametrize("text", [*blocks("yaml"), (ROOT / "examples/rayservice.yaml").read_text()])
def test_yaml_examples_are_clean(text, tmp_path, capsys):
    (tmp_path / "example.yaml").write_text(text)
    assert main(["check", "--strict", str(tmp_path)]) == 0
    assert "Checked 1 " in capsys.readouterr().err


@pytest.mark.parametrize("session", blocks("console"))
def test_the_checker_prints_what_the_manual_shows(session, tmp_path, monkeypatch, capsys):
    name, content, command, output = re.fullmatch(
        r"\$ cat (.*?)\n(.*)\$ serve-ext (.*?)\n(.*)", session, re.S
    ).groups()
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(content)
    main(command.split())
    assert capsys.readouterr().out == re.sub(r"Ray [\d.]+", f"Ray {ray.__version__}", output)


def test_every_code_option_and_metric_is_listed():
    assert dict(re.findall(r"\| `([a-z-]+)` \| (error|warning|note) ", REFERENCE)) == SEVERITIES
    options = {f"{name}.{key}" for name, section in DEFAULTS for key, _ in section}
    assert set(re.findall(r"\| `(\w+\.\w+)` ", REFERENCE)) == options
    listed = re.findall(r"\| `(serve_ext_\w+)` ", REFERENCE)
    assert set(listed) == {name for name in METRICS if name.startswith("serve_ext")}


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
