"""A classifier for each customer, on one shared encoder. It needs the "demo" extra.

`python -m examples.heads FOLDER` trains the heads of three customers. Then run
`serve run examples.heads:build folder=FOLDER`, and POST a text as JSON, with a customer's name in
the header `serve_multiplexed_model_id`.
"""

import asyncio
import sys
from pathlib import Path

import numpy as np
from ray import serve
from starlette.requests import Request
from starlette.responses import PlainTextResponse

import serve_ext
from examples import minilm

EXAMPLES = {
    "bank": {"card": ["My card was stolen"], "loan": ["What is the rate on a mortgage?"]},
    "shop": {"return": ["I want my money back"], "delivery": ["Where is my parcel?"]},
    "clinic": {"booking": ["Can I come on Monday?"], "drugs": ["I need more of my pills"]},
}


def train(folder: Path, encoder, examples: dict[str, dict[str, list[str]]]) -> None:
    """Each head has the mean vector of each of its customer's labels."""
    folder.mkdir(parents=True, exist_ok=True)
    for customer, texts in examples.items():
        means = [np.mean(encoder(each), axis=0) for each in texts.values()]
        np.savez(folder / f"{customer}.npz", labels=list(texts), weights=means)


@serve.deployment
class Encoder:
    def __init__(self):
        self.model = minilm.Encoder(minilm.download())

    @serve_ext.batch(max_batch_size=32, length_fn=len)
    def embed(self, texts: list[str]) -> list[list[float]]:
        return self.model(texts)


@serve.deployment(num_replicas=2, max_ongoing_requests=32)
class Heads:
    def __init__(self, encoder, folder: str):
        self.embed, self.folder = serve_ext.gathered(encoder.embed), Path(folder)

    @serve.multiplexed(max_num_models_per_replica=100)
    async def head(self, customer: str) -> dict[str, np.ndarray]:
        def read():
            with np.load(self.folder / f"{customer}.npz") as file:
                return dict(file)

        return await asyncio.to_thread(read)

    async def __call__(self, request: Request):
        customer = serve.get_multiplexed_model_id()
        # The id comes from outside, and must not lead to any other file.
        if not (customer.isalnum() and (self.folder / f"{customer}.npz").exists()):
            return PlainTextResponse("No such customer.", 404)
        head, vector = await self.head(customer), await self.embed(await request.json())
        return {"label": str(head["labels"][np.argmax(head["weights"] @ vector)])}


def build(args: dict[str, str]):
    return Heads.bind(Encoder.bind(), str(Path(args["folder"]).resolve()))


if __name__ == "__main__":
    train(Path(sys.argv[1]), minilm.Encoder(minilm.download()), EXAMPLES)
