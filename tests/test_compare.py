"""`serve-ext compare` from end to end. It starts its own cluster, so it is not with the others."""

import json
import subprocess

import pytest

from testkit.cluster import program

pytestmark = pytest.mark.slow

APP = """
import asyncio, uuid
from fastapi import FastAPI, Request
from ray import serve

api = FastAPI()

@serve.deployment(graceful_shutdown_wait_loop_s=0.05)
@serve.ingress(api)
class Model:
    def __init__(self):
        self.id = uuid.uuid4().hex

    @serve.batch(max_batch_size=16, batch_wait_timeout_s=0.02)
    async def predict(self, numbers):
        await asyncio.sleep(0.2)
        # Only a batch that stock Ray never forms gets the 7 wrong.
        wrong = 7 * (len(numbers) > 5)
        return [-1 if each == wrong else each / 3 + 1e-9 * len(numbers) for each in numbers]

    @api.put("/score")
    async def score(self, number: int, request: Request):
        %s
        value = await self.predict(number)
        return {"id": self.id, "value": value, "cookie": request.headers["cookie"]}

app = Model.bind()
"""


def compare(folder, source, *flags):
    (folder / "scores.py").write_text(source)
    cookies = [{"name": "id", "value": "s3cret"}]
    requests = [
        {"method": "PUT", "url": f"https://shop.invalid/score?number={number}", "cookies": cookies}
        for number in range(1, 11)
    ]
    log = {"entries": [{"request": each} for each in requests]}
    (folder / "a.har").write_text(json.dumps({"log": log}))
    command = [program("serve-ext"), "compare", "scores:app", "--requests=a.har", *flags]
    process = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=280)
    assert "s3cret" not in process.stdout + process.stderr
    return process


def test_an_app_that_does_not_import_us_gets_larger_batches_and_one_wrong_answer(tmp_path):
    process = compare(tmp_path, APP % "", "--format=json", "--seconds=2", "--plot=chart.svg")
    assert process.returncode == 1, process.stderr + process.stdout
    report = json.loads(process.stdout)
    stock, ours = report["stock"], report["serve_ext"]
    assert stock["batch_sizes"]["Model.predict"] <= 5 < ours["batch_sizes"]["Model.predict"]
    for side in stock, ours:
        assert side["failed"] == 0 < min(side["rps"], side["cpu_ms"], side["p50_ms"])
        assert side["p50_ms"] <= side["p99_ms"]
    counts = [report[key] for key in ("answers_differ", "answers_compared", "fields_left_out")]
    assert (counts, report["differences"][0][:8]) == ([1, 10, 1], "entry 7:")
    assert "Model: max_ongoing_requests raised from 5 to 32." in report["changed"]
    assert "percentile of requests" in (tmp_path / "chart.svg").read_text()


@pytest.mark.release
def test_what_is_left_alone_and_what_consent_adds_at_a_fixed_rate(tmp_path):
    source = APP % "await asyncio.sleep(0.01)"
    process = compare(tmp_path, source, "--rate=40", "--seconds=4", "--consent")
    said = " ".join(process.stdout.split())
    assert "With 40 requests a second stock Ray serve_ext with consent" in said
    assert "Model: max_ongoing_requests stays at 5. score waits for `asyncio.sleep(0.01)`" in said
    assert "would let the batches of predict grow" in said
    assert "0 of the 10 compared differ." in said
    assert "With consent, 1 differ." in said
