"""The command. `tests/cluster/test_dashboard.py` runs its queries and rules for real."""

import json
import re

from serve_ext._cli import main
from serve_ext._core.stats import METRICS


def test_it_writes_both_files_and_keeps_an_edited_one(tmp_path, capsys):
    folder = tmp_path / "new"
    assert main(["dashboard", str(folder)]) == main(["dashboard", str(folder)]) == 0
    rules, dashboard = sorted(folder.iterdir())
    text = rules.read_text() + dashboard.read_text()
    used = {re.sub("_(total|sum|count)$", "", each) for each in re.findall(r"\bray_(\w+)", text)}
    assert {"serve_ext_capacity_used"} < used <= METRICS.keys()
    assert len({each["id"] for each in json.loads(dashboard.read_text())["panels"]}) == 10

    rules.write_text("mine")
    assert (main(["dashboard", str(folder)]), rules.read_text()) == (2, "mine")
    assert "--force" in capsys.readouterr().err
    assert main(["dashboard", "--force", str(folder)]) == 0
    assert main(["dashboard", str(rules)]) == 2
