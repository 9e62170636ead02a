"""An embedding service with OpenAI's route. Start it with `serve run examples.embeddings:app`."""

import base64
import struct
from typing import Literal

from fastapi import FastAPI
from pydantic import BaseModel
from ray import serve

import serve_ext
from examples import minilm

api = FastAPI()


class Request(BaseModel):
    input: str | list[str]
    model: str = minilm.REPOSITORY
    encoding_format: Literal["float", "base64"] = "float"


def packed(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


@serve.deployment
class Encoder:
    def __init__(self, load=lambda: minilm.Encoder(minilm.download())):
        self.model = load()

    @serve_ext.batch(max_batch_size=32, length_fn=len)
    def embed(self, texts: list[str]) -> list[tuple[list[float], int]]:
        return list(zip(self.model(texts), map(self.model.count_tokens, texts), strict=True))


@serve.deployment
@serve.ingress(api)
class Embeddings:
    def __init__(self, encoder):
        self.embed = serve_ext.gathered(encoder.embed)

    @api.post("/v1/embeddings")
    async def embeddings(self, request: Request) -> dict:
        texts = [request.input] if isinstance(request.input, str) else request.input
        results = await serve_ext.map(self.embed, texts)
        encode = packed if request.encoding_format == "base64" else list
        tokens = sum(count for _, count in results)
        return {
            "object": "list",
            "model": minilm.REPOSITORY,
            "data": [
                {"object": "embedding", "index": index, "embedding": encode(vector)}
                for index, (vector, _) in enumerate(results)
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


app = Embeddings.bind(Encoder.bind())
