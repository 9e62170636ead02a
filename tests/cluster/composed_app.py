"""An ingress that batches nothing, in a module that has other deployments' batched functions."""

import asyncio

from ray import serve

import serve_ext
from testkit.apps import QUICK_EXIT


@serve_ext.batch(max_batch_size=16, length_fn=len, isolate_errors=True)
async def embed(texts):
    await asyncio.sleep(0.002 + 0.0005 * len(texts) * max(map(len, texts)))
    return [1 / len(text) for text in texts]


async def read(request):
    """The ingress imports this module for it."""
    return await request.json()


@serve_ext.options(batching={"auto_limit": True, "on_conflict": "error"})
@serve.deployment(user_config={"size": 16}, **QUICK_EXIT)
class Model:
    def reconfigure(self, config):
        embed.set_max_batch_size(config["size"])

    async def __call__(self, texts):
        return len(await asyncio.gather(*map(embed, texts), return_exceptions=True))


@serve.deployment(**QUICK_EXIT)
class Ingress:
    def __init__(self, model):
        self._model = model

    async def __call__(self, request):
        return await self._model.remote(await read(request))


app = Ingress.bind(Model.bind())
