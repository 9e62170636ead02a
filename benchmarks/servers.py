"""`python -m benchmarks.servers KIND PORT MODEL TOKENIZER [CORE]`: a contestant of the comparison.

Each serves the same encoder on one thread, in batches of up to 32 with a wait of 10 ms, until it
is killed. A kind that ends in "-bodies" takes a list of texts in each request. The peers sort
each batch by length, as hand-tuned Ray does. Only their code paths need their packages.
"""

import asyncio
import json
import os
import sys
import time
from functools import partial

from examples import minilm

KIND, HAS_BODIES = sys.argv[1].removesuffix("-bodies"), sys.argv[1].endswith("-bodies")
PORT, FILES = sys.argv[2], tuple(sys.argv[3:5])
BODIES_IN_A_BATCH = 4
MODEL_CORES = set(map(int, sys.argv[5:6]))
LIFETIME_S = 900


class Encoder(minilm.Encoder):
    def __call__(self, texts):
        if MODEL_CORES:
            os.sched_setaffinity(0, MODEL_CORES)  # Of this thread alone.
        return super().__call__(texts)


def _answers(encoder, texts):
    return [{"vector": vector, "batch": len(texts)} for vector in encoder.in_sorted_groups(texts)]


def _for_bodies(encoder, bodies):
    vectors = iter(encoder.in_sorted_groups([text for body in bodies for text in body]))
    return [[next(vectors) for _ in body] for body in bodies]


def _behind_an_ingress():
    """On stock, the ingress sends each body as a list, and the model batches those."""
    from ray import serve
    from starlette.responses import JSONResponse

    import serve_ext

    @serve.deployment(max_ongoing_requests=4 * BODIES_IN_A_BATCH)
    class ByHand:
        def __init__(self):
            self._encoder = Encoder(FILES)

        @serve.batch(max_batch_size=BODIES_IN_A_BATCH)
        async def __call__(self, bodies):
            return await asyncio.to_thread(_for_bodies, self._encoder, bodies)

    @serve.deployment
    class Model:
        def __init__(self):
            self._encoder = Encoder(FILES)

        @serve_ext.batch(max_batch_size=minilm.BATCH_SIZE, length_fn=len, overlap=True)
        def __call__(self, texts):
            return self._encoder(texts)

    class Ingress:
        def __init__(self, model):
            self._model = model

    @serve.deployment(max_ongoing_requests=4 * BODIES_IN_A_BATCH)
    class Passing(Ingress):
        async def __call__(self, request):
            return JSONResponse(await self._model.remote(await request.json()))

    @serve.deployment
    class Mapping(Ingress):
        async def __call__(self, request):
            return JSONResponse(await serve_ext.map(self._model, await request.json()))

    return Mapping.bind(Model.bind()) if KIND == "serve_ext" else Passing.bind(ByHand.bind())


def ray_serve() -> None:
    from testkit.cluster import local_cluster

    ours = {"length_fn": len, "overlap": True}
    tuning = {"tuned": {"hand_tuned": True}, "serve_ext": ours}.get(KIND, {})
    with local_cluster() as cluster:
        cluster.port = int(PORT)
        app = partial(minilm.app, FILES, kind=Encoder, **tuning)
        app = _behind_an_ingress if HAS_BODIES else app
        with cluster.serving(app, plugin=KIND == "serve_ext"):
            time.sleep(LIFETIME_S)


# Both peers start their workers by importing this module again, so their classes are top-level.
if KIND == "mosec":
    import mosec

    class Worker(mosec.Worker):
        def __init__(self):
            super().__init__()
            self._encoder = Encoder(FILES)

        def serialize(self, data):
            # The default indents its JSON, which the others do not pay for.
            return json.dumps(data).encode()

        def forward(self, data):
            return (_for_bodies if HAS_BODIES else _answers)(self._encoder, data)

    def main() -> None:
        os.environ.update(MOSEC_ADDRESS="127.0.0.1", MOSEC_PORT=PORT, MOSEC_TIMEOUT="60000")
        server = mosec.Server()
        size = BODIES_IN_A_BATCH if HAS_BODIES else minilm.BATCH_SIZE
        server.append_worker(Worker, max_batch_size=size, max_wait_time=10, route="/predict")
        server.run()

elif KIND == "litserve":
    import litserve

    class Api(litserve.LitAPI):
        def setup(self, device):
            self._encoder = Encoder(FILES)

        def decode_request(self, request):
            return request

        def predict(self, texts):
            return _answers(self._encoder, texts)

        def encode_response(self, output):
            return output

    def main() -> None:
        api = Api(max_batch_size=minilm.BATCH_SIZE, batch_timeout=0.01, api_path="/predict")
        server = litserve.LitServer(api, accelerator="cpu", timeout=60)
        server.run(host="127.0.0.1", port=PORT, log_level="error", generate_client_file=False)

else:
    main = ray_serve

if __name__ == "__main__":
    main()
