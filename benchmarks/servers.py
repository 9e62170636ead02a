"""`python -m benchmarks.servers KIND PORT MODEL TOKENIZER [CORE]`: a contestant of the comparison.

Each serves the same encoder on one thread, in batches of up to 32 with a wait of 10 ms, until it
is killed. The peers sort each batch by length, as hand-tuned Ray does. Only their code paths
need their packages.
"""

import json
import os
import sys
import time
from functools import partial

from examples import minilm

KIND, PORT, FILES = sys.argv[1], sys.argv[2], tuple(sys.argv[3:5])
MODEL_CORES = set(map(int, sys.argv[5:6]))
LIFETIME_S = 900


class Encoder(minilm.Encoder):
    def __call__(self, texts):
        if MODEL_CORES:
            os.sched_setaffinity(0, MODEL_CORES)  # Of this thread alone.
        return super().__call__(texts)


def _answers(encoder, texts):
    return [{"vector": vector, "batch": len(texts)} for vector in encoder.in_sorted_groups(texts)]


def ray_serve() -> None:
    from testkit.cluster import local_cluster

    ours = {"length_fn": len, "overlap": True}
    tuning = {"tuned": {"hand_tuned": True}, "serve_ext": ours}.get(KIND, {})
    with local_cluster() as cluster:
        cluster.port = int(PORT)
        app = partial(minilm.app, FILES, kind=Encoder, **tuning)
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
            return _answers(self._encoder, data)

    def main() -> None:
        os.environ.update(MOSEC_ADDRESS="127.0.0.1", MOSEC_PORT=PORT, MOSEC_TIMEOUT="60000")
        server = mosec.Server()
        server.append_worker(
            Worker, max_batch_size=minilm.BATCH_SIZE, max_wait_time=10, route="/predict"
        )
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
