"""The stand-ins that need no cluster."""

import asyncio
from logging.handlers import RotatingFileHandler

import pytest
from ray.serve._private.logging_utils import ServeFormatter

from serve_ext._ray.stand_ins import logs


def proxy_request(line):
    """Named as the function of Serve's that writes the access log."""
    logs._logger.error(line)


@pytest.fixture
def handler(tmp_path, monkeypatch):
    handler = RotatingFileHandler(tmp_path / "log", maxBytes=10_000, backupCount=9)
    handler.setFormatter(ServeFormatter("replica", "1"))
    monkeypatch.setattr(logs._logger, "handlers", [handler])
    yield handler
    logs.let_go()
    handler.close()


def messages(*paths):
    return [line.split(" -- ")[1] for path in paths for line in path.read_text().splitlines()]


@pytest.mark.parametrize("is_ours", [True, False])
def test_our_apps_lines_wait_for_the_end_of_the_turn_and_keep_their_order(
    handler, tmp_path, is_ours
):
    async def log():
        logs.gather_while(lambda: is_ours)
        proxy_request("a")
        assert messages(tmp_path / "log") == ([] if is_ours else ["a"])
        logs._logger.error("b")
        proxy_request("c")
        await asyncio.sleep(0)

    asyncio.run(log())
    assert messages(tmp_path / "log") == ["a", "b", "c"]


def test_files_roll_over_at_their_size_and_no_line_is_lost(handler, tmp_path):
    async def log():
        logs.gather_while(lambda: True)
        for number in range(1000):
            proxy_request(number)
            if number % 70 == 0:
                await asyncio.sleep(0)
        logs.let_go()

    asyncio.run(log())
    files = sorted(tmp_path.iterdir(), reverse=True)
    assert messages(*files) == list(map(str, range(1000)))
    assert 5000 < max(each.stat().st_size for each in files) <= 10_000
