"""A cross-encoder that ranks passages for a query. Run `serve run examples.reranker:app`.

POST {"query": "...", "passages": ["...", ...]}. It needs the "models" extra.
"""

from ray import serve
from starlette.requests import Request

import serve_ext

REPOSITORY = "cross-encoder/ms-marco-MiniLM-L6-v2"


@serve.deployment
class CrossEncoder:
    def __init__(self):
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
        self.model = AutoModelForSequenceClassification.from_pretrained(REPOSITORY)
        self.model.requires_grad_(False)

    @serve_ext.batch(max_batch_size=32, length_fn=lambda pair: len(pair[0]) + len(pair[1]))
    def score(self, pairs: list[tuple[str, str]]) -> list[float]:
        inputs = self.tokenizer(pairs, padding=True, truncation=True, return_tensors="pt")
        return self.model(**inputs).logits[:, 0].tolist()


@serve.deployment
class Reranker:
    def __init__(self, encoder):
        self.score = serve_ext.gathered(encoder.score)

    async def __call__(self, request: Request) -> list[dict]:
        body = await request.json()
        scores = await serve_ext.map(self.score, [(body["query"], p) for p in body["passages"]])
        ranked = sorted(enumerate(scores), key=lambda each: each[1], reverse=True)
        return [{"index": index, "score": score} for index, score in ranked]


app = Reranker.bind(CrossEncoder.bind())
