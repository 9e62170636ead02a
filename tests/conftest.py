import logging

import hypothesis
import pytest

import testkit  # noqa: F401 (keeps Ray on 127.0.0.1, so it comes before Ray)
from serve_ext import _log

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def faults():
    """A fault that a hook contained still fails the test, unless the test clears it."""
    yield _log.faults
    contained = set(_log.faults)
    _log.faults.clear()
    assert not contained


@pytest.fixture
def said():
    """The lines that the plugin logs in this process."""
    lines = []
    _log.warned.clear()

    class Collect(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("serve_ext:"):
                lines.append(record.getMessage())

    logger, handler = logging.getLogger("ray.serve"), Collect()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
    logger.setLevel(level)
