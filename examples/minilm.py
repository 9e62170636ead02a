"""all-MiniLM-L6-v2 as an ordinary Serve app, and text to send it. Needs the "demo" extra."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH_SIZE = 32
_MOST_TOKENS = 256
_WORDS = (
    "the a model server request batch queue network client answer quickly waits sends for and of"
)


def download() -> tuple[str, str]:
    try:
        from huggingface_hub import hf_hub_download

        names = ("onnx/model.onnx", "tokenizer.json")
        return tuple(hf_hub_download(REPOSITORY, name) for name in names)
    except Exception as error:
        raise SystemExit(
            f"Could not download {REPOSITORY} from huggingface.co ({type(error).__name__}). "
            'Check the network, and that the "demo" extra is installed.'
        ) from None


def _text(number: int, words: int) -> str:
    return " ".join(random.Random(number).choices(_WORDS.split(), k=words))


def short_text(number: int) -> str:
    return _text(number, 10)


def mixed_text(number: int) -> str:
    """Of each 20 texts, in random order, 16 have 12 tokens, 3 have 48 and one has 256."""
    block, place = divmod(number, 20)
    words = random.Random(block).sample([10] * 16 + [46] * 3 + [_MOST_TOKENS - 2], 20)
    return _text(number, words[place])


class Encoder:
    """Runs on one CPU thread, and pads each batch to its longest text."""

    def __init__(self, files: tuple[str, str]) -> None:
        import onnxruntime
        import tokenizers

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(files[0], options)
        self._tokenizer = tokenizers.Tokenizer.from_file(files[1])
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MOST_TOKENS)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def count_tokens(self, text: str) -> int:
        return len(self._ids(text))

    def __call__(self, texts: list[str]) -> list[list[float]]:
        import numpy as np

        rows = list(map(self._ids, texts))
        longest = max(map(len, rows))
        ids = np.array([row + [0] * (longest - len(row)) for row in rows], dtype=np.int64)
        mask = (ids != 0).astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        summed = (self._session.run(None, inputs)[0] * mask[..., None]).sum(axis=1)
        return (summed / np.linalg.norm(summed, axis=1, keepdims=True)).round(6).tolist()

    def in_sorted_groups(self, texts: list[str]) -> list[list[float]]:
        """What a careful user writes: texts within twice each other's length run together."""
        groups: dict[int, list[int]] = {}
        shortest = 0
        for index in sorted(range(len(texts)), key=lambda index: len(texts[index])):
            if len(texts[index]) > 2 * shortest:
                shortest = len(texts[index])
            groups.setdefault(shortest, []).append(index)
        vectors = {}
        for group in groups.values():
            vectors.update(zip(group, self([texts[index] for index in group]), strict=True))
        return [vectors[index] for index in range(len(texts))]


def app(
    files: tuple[str, str],
    hand_tuned: bool = False,
    kind: type = Encoder,
    options: dict[str, Any] | None = None,
    plain_def: bool = False,
    **extras: Any,
) -> Any:
    """`options` go to `serve_ext.options`, and `extras` to `serve_ext.batch`."""
    from ray import serve
    from starlette.responses import JSONResponse

    if options or extras or plain_def:
        import serve_ext

    decorator = serve_ext.batch if extras or plain_def else serve.batch
    batch = decorator(max_batch_size=BATCH_SIZE, **extras)
    tuning = {"max_ongoing_requests": 2 * BATCH_SIZE} if hand_tuned else {}

    @serve.deployment(graceful_shutdown_wait_loop_s=0.1, **tuning)
    class Embedder:
        def __init__(self):
            encoder = kind(files)
            self._encode = encoder.in_sorted_groups if hand_tuned else encoder
            self._thread = ThreadPoolExecutor(1)

        def _answers(self, texts):
            return [{"vector": vector, "batch": len(texts)} for vector in self._encode(texts)]

        if plain_def:

            @batch
            def embed(self, texts):
                return self._answers(texts)

        else:

            @batch
            async def embed(self, texts):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._thread, self._answers, texts)

        async def __call__(self, request):
            return JSONResponse(await self.embed(await request.json()))

    return (serve_ext.options(**options)(Embedder) if options else Embedder).bind()
