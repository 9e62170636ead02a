"""Embeds search queries under `torch.compile`. Start it with `serve run examples.compiled:app`.

It needs the "models" extra, and a C++ compiler for PyTorch's default backend.
"""

import torch
import transformers
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

import serve_ext

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = [1, 8, 32]
# Every query is padded or cut to this length, so only the batch's size varies.
TOKENS = 16


class Encoder:
    def __init__(self, backend: str = "inductor") -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
        self._model = transformers.AutoModel.from_pretrained(REPOSITORY)
        self._run = torch.compile(self._vectors, dynamic=False, backend=backend)

    def _vectors(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self._model(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(dim=1))

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> list[list[float]]:
        fixed = {"padding": "max_length", "truncation": True, "max_length": TOKENS}
        inputs = self._tokenizer(texts, return_tensors="pt", **fixed)
        return self._run(inputs["input_ids"], inputs["attention_mask"]).tolist()


@serve.deployment
class Queries:
    async def __init__(self, load=Encoder):
        self.encode = load()
        await serve_ext.warm_up(self.embed, "an example")

    @serve_ext.batch(sizes=SIZES)
    def embed(self, texts: list[str]) -> list[list[float]]:
        return self.encode(texts)

    async def __call__(self, request: Request) -> JSONResponse:
        if not isinstance(text := await request.json(), str):
            return JSONResponse("Send the query as a JSON string.", status_code=400)
        return JSONResponse(await self.embed(text))


app = Queries.bind()
