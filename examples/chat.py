"""OpenAI's chat route, with continuous batching. Start it with `serve run examples.chat:app`."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Literal

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import AliasChoices, BaseModel, Field
from ray import serve

import serve_ext
from examples.language_model import LanguageModel, Sequence

# These two bound the memory that the caches take. Further requests wait outside the replica.
MOST_SEQUENCES, MOST_TOKENS = 16, 1024

api = FastAPI()


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class Request(BaseModel, extra="forbid"):
    model: str = ""
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    temperature: float = Field(1, ge=0, le=2)
    stream: bool = False


def bad_request(message: str) -> JSONResponse:
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, 400)


@api.exception_handler(RequestValidationError)
def invalid_request(_, error: RequestValidationError) -> JSONResponse:
    return bad_request(" ".join(f"{each['loc'][-1]}: {each['msg']}." for each in error.errors()))


def prompt_tokens(sequences: list[Sequence]) -> int:
    return sum(len(each.prompt) for each in sequences)


@serve.deployment(max_ongoing_requests=MOST_SEQUENCES)
@serve.ingress(api)
class Chat:
    def __init__(self, load=LanguageModel):
        self.model = load()

    # The running sequences wait for one such batch at most, so its tokens bound their pause.
    @serve_ext.batch(
        max_batch_size=MOST_TOKENS, batch_wait_timeout_s=0, batch_size_fn=prompt_tokens
    )
    def prefill(self, sequences: list[Sequence]) -> list[int]:
        return self.model.advance(sequences)

    @serve_ext.batch(max_batch_size=MOST_SEQUENCES, batch_wait_timeout_s=0)
    def decode(self, sequences: list[Sequence]) -> list[int]:
        return self.model.advance(sequences)

    async def _generate(self, sequence: Sequence, tokens: asyncio.Queue[int | None]) -> None:
        try:
            tokens.put_nowait(await self.prefill(sequence))
            while not sequence.finish_reason:
                tokens.put_nowait(await self.decode(sequence))
        finally:
            sequence.free()
            tokens.put_nowait(None)

    async def _pieces(self, sequence: Sequence) -> AsyncIterator[str]:
        """The text of each token. The steps have a task of their own, so no reader delays them."""
        tokens, read, said = asyncio.Queue(), [], 0
        steps = asyncio.create_task(self._generate(sequence, tokens))
        try:
            while (token := await tokens.get()) is not None:
                read.append(token)
                text = self.model.text(read)
                if not (sequence.finish_reason and len(read) == len(sequence.output)):
                    # A character may take several tokens.
                    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
                yield text[said:]
                said = len(text)
            await steps
        finally:
            steps.cancel()

    async def _events(self, sequence: Sequence, head: dict) -> AsyncIterator[str]:
        def event(delta: dict, finish_reason: str | None = None) -> str:
            choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
            chunk = {**head, "object": "chat.completion.chunk", "choices": [choice]}
            return f"data: {json.dumps(chunk)}\n\n"

        role = {"role": "assistant"}
        async with aclosing(self._pieces(sequence)) as pieces:
            async for piece in pieces:
                yield event({**role, "content": piece})
                role = {}
        yield event({}, sequence.finish_reason) + "data: [DONE]\n\n"

    @api.post("/v1/chat/completions")
    async def complete(self, request: Request):
        prompt = self.model.prompt(request.model_dump()["messages"])
        room = MOST_TOKENS - len(prompt)
        if room < (request.max_tokens or 1):
            why = f"The prompt has {len(prompt)} tokens, and {MOST_TOKENS} fit with the answer."
            return bad_request(f"{why} Shorten it, or lower max_tokens.")
        sequence = Sequence(prompt, request.max_tokens or room, request.temperature)
        head = {"id": uuid.uuid4().hex, "created": int(time.time()), "model": self.model.name}
        if request.stream:
            return StreamingResponse(self._events(sequence, head), media_type="text/event-stream")
        text = "".join([piece async for piece in self._pieces(sequence)])
        message = {"role": "assistant", "content": text}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(sequence.output)}
        return {
            **head,
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "finish_reason": sequence.finish_reason}],
            "usage": {**usage, "total_tokens": sum(usage.values())},
        }


app = Chat.bind()
