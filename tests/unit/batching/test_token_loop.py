"""Continuous batching: requests that loop over a batched step, on a virtual clock."""

import asyncio
import random

import pytest

import serve_ext
from tests.unit.helpers import virtual


@pytest.mark.parametrize("wait_s", [0, 0.01])
@pytest.mark.parametrize("seed", range(5))
@virtual
async def test_running_sequences_share_every_step_and_wait_for_one_prefill(seed, wait_s):
    chance, device, passes = random.Random(seed), asyncio.Lock(), []

    async def run(kind, sequences):
        async with device:
            passes.append((kind, set(sequences)))
            await asyncio.sleep(chance.uniform(0.02, 0.05))
        return sequences

    @serve_ext.batch(max_batch_size=2, batch_wait_timeout_s=wait_s)
    async def prefill(sequences):
        return await run("prefill", sequences)

    @serve_ext.batch(max_batch_size=64, batch_wait_timeout_s=wait_s)
    async def decode(sequences):
        return await run("decode", sequences)

    async def generate(number):
        await asyncio.sleep(chance.uniform(0, 3))
        await prefill(number)
        for _ in range(chance.choice([2, 8, 40])):
            await decode(number)

    await asyncio.gather(*map(generate, range(60)))
    for number in range(60):
        its = [at for at, (_, sequences) in enumerate(passes) if number in sequences]
        running = [
            kind if number not in among else "own" for kind, among in passes[its[1] : its[-1]]
        ]
        assert "decode" not in running
        assert "prefill prefill" not in " ".join(running)
        # The step that had been formed before its prefill ended is the only one that it misses.
        assert [kind for kind, _ in passes[its[0] : its[1]]].count("decode") <= 1
