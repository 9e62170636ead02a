"""`python -m benchmarks.chat_peer KIND PORT`: the chat benchmark's model in LitServe.

KIND is `batched` for its batched streams, or `continuous` for its loop of that name.
"""

import sys

import litserve
from litserve.loops.continuous_batching_loop import ContinuousBatchingLoop, Output
from litserve.utils import LitAPIStatus

from benchmarks.chat import model, sequence_of, steps
from examples.chat import MOST_SEQUENCES


class Batched(litserve.LitAPI):
    def setup(self, device):
        self.model = model()

    def decode_request(self, request):
        return sequence_of(self.model, request)

    def predict(self, sequences):
        yield from steps(self.model, sequences)

    def encode_response(self, chunks):
        for tokens in chunks:
            yield [{} if each is None else {"content": self.model.text([each])} for each in tokens]


class Continuous(litserve.LitAPI):
    def setup(self, device):
        self.model, self.live = model(), {}

    def add_request(self, uid, request):
        self.live[uid] = sequence_of(self.model, request)

    def has_capacity(self):
        return len(self.live) < MOST_SEQUENCES

    def has_active_requests(self):
        return bool(self.live)

    def step(self, _):
        live, outputs = dict(self.live), []
        for uid, token in zip(live, self.model.advance([*live.values()]), strict=True):
            outputs.append(Output(uid, {"content": self.model.text([token])}, LitAPIStatus.OK))
            if live[uid].finish_reason:
                outputs.append(Output(uid, {}, LitAPIStatus.FINISH_STREAMING))
                del self.live[uid]
        return outputs

    def predict(self, _):
        yield

    def encode_response(self, output):
        return output


if __name__ == "__main__":
    settings = {"max_batch_size": MOST_SEQUENCES, "batch_timeout": 0.01, "stream": True}
    if sys.argv[1] == "batched":
        api = Batched(**settings)
    else:
        api = Continuous(**settings, loop=ContinuousBatchingLoop())
    server = litserve.LitServer(api, accelerator="cpu", timeout=False)
    server.run(host="127.0.0.1", port=sys.argv[2], log_level="error", generate_client_file=False)
