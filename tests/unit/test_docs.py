"""The examples in the manual run, and its tables match the code."""

import re
from pathlib import Path

import pytest
import ray

from serve_ext._cli import main
from serve_ext._finding import SEVERITIES
from serve_ext._options import Options

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def blocks(language):
    return [
        pytest.param(block, id=name)
        for name, path in sorted(PAGES.items())
        for block in re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.M | re.S)
    ]


@pytest.mark.parametrize("source", blocks("python"))
def test_python_examples(source, mocker):
    mocker.patch("ray.serve.api.RAY_SERVE_FORCE_LOCAL_TESTING_MODE", True)
    names = {"__name__": "example"}
    exec(source, names)  # Most examples assert their own result.
    assert names.keys() & {"serve_ext", "EXTENSION"}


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
    assert (
        dict(re.findall(r"\| `([a-z-]+)` \| (error|warning) ", PAGES["check.md"].read_text()))
        == SEVERITIES
    )
    options = {
        f"{name}.{key}" for name, section in vars(Options()).items() for key in vars(section)
    }
    assert set(re.findall(r"\| `(\w+\.\w+)` ", PAGES["options.md"].read_text())) == options
    source = "".join(path.read_text() for path in ROOT.glob("serve_ext/*/adapter/metrics.py"))
    listed = re.findall(r"\| `(serve_ext_\w+)` ", PAGES["operations.md"].read_text())
    assert set(listed) == set(re.findall(r'"(serve_ext_\w+)"', source))


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
