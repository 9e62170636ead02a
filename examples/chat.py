"""OpenAI's chat route, with continuous batching. Start it with `serve run examples.chat:app`."""

import asyncio
import json
import random
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Literal

import torch
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import AliasChoices, BaseModel, Field, model_validator
from ray import serve

import serve_ext
from examples.language_model import LanguageModel, Sequence

# These two bound the memory that the caches take. Further sequences wait for a place.
MOST_SEQUENCES, MOST_TOKENS = 16, 1024

api = FastAPI()


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


class StreamOptions(BaseModel):
    include_usage: bool = False


class Request(BaseModel, extra="forbid"):
    """A parameter that is not here is refused, as to ignore it would change the answer."""

    model: str = ""
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    stop: str | list[str] = Field([])
    seed: int | None = None
    n: int = Field(1, ge=1, le=MOST_SEQUENCES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""

    @model_validator(mode="before")
    @classmethod
    def without_nulls(cls, given):
        is_object = isinstance(given, dict)
        return {k: v for k, v in given.items() if v is not None} if is_object else given

    def stops(self) -> list[str]:
        return [each for each in ([self.stop] if isinstance(self.stop, str) else self.stop) if each]


def bad_request(message: str) -> JSONResponse:
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, 400)


@api.exception_handler(RequestValidationError)
def invalid_request(_, error: RequestValidationError) -> JSONResponse:
    return bad_request(" ".join(f"{each['loc'][-1]}: {each['msg']}." for each in error.errors()))


def sayable(text: str, stops: list[str], is_whole: bool) -> tuple[str, bool]:
    """The part of the text that no later token can take back, and whether a stop has ended it."""
    if found := [at for each in stops if (at := text.find(each)) >= 0]:
        return text[: min(found)], True
    if is_whole:
        return text, False
    # A character may take several tokens, and so may a stop.
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    starts = range(max(0, len(text) - max(map(len, stops), default=0)), len(text))
    held = (at for at in starts if any(each.startswith(text[at:]) for each in stops))
    return text[: next(held, len(text))], False


def usage(sequences: list[Sequence]) -> dict[str, int]:
    counts = {
        "prompt_tokens": len(sequences[0].prompt),
        "completion_tokens": sum(len(each.output) for each in sequences),
    }
    return {**counts, "total_tokens": sum(counts.values())}


@serve.deployment(max_ongoing_requests=MOST_SEQUENCES)
@serve.ingress(api)
class Chat:
    def __init__(self, load=LanguageModel):
        self.model, self._started_at = load(), int(time.time())
        self._places = asyncio.Semaphore(MOST_SEQUENCES)

    # A new prompt is read in the same pass that gives the others their next tokens.
    @serve_ext.batch(max_batch_size=MOST_SEQUENCES, batch_wait_timeout_s=0)
    def step(self, sequences: list[Sequence]) -> list[int]:
        return self.model.advance(sequences)

    async def _generate(self, sequence: Sequence, stops: list[str], say) -> None:
        said = 0
        try:
            async with self._places:
                while not sequence.finish_reason:
                    await self.step(sequence)
                    text = self.model.text(sequence.output)
                    text, has_stopped = sayable(text, stops, bool(sequence.finish_reason))
                    if has_stopped:
                        sequence.finish_reason = "stop"
                    say(text[said:])
                    said = len(text)
        finally:
            sequence.free()
            say(None)

    async def _pieces(self, sequences: list[Sequence], stops: list[str]):
        """Each token's text with its sequence's index, and then None for that sequence's end.

        The steps have tasks of their own, so no reader delays them.
        """
        pieces = asyncio.Queue()
        tasks = [
            asyncio.create_task(
                self._generate(each, stops, lambda text, at=at: pieces.put_nowait((at, text)))
            )
            for at, each in enumerate(sequences)
        ]
        try:
            for _ in tasks:
                while (piece := await pieces.get())[1] is not None:
                    yield piece
                await tasks[piece[0]]
                yield piece
        finally:
            for task in tasks:
                task.cancel()

    async def _events(
        self, sequences: list[Sequence], request: Request, head: dict
    ) -> AsyncIterator[str]:
        def event(**parts) -> str:
            return f"data: {json.dumps({**head, 'object': 'chat.completion.chunk', **parts})}\n\n"

        roles = {at: {"role": "assistant"} for at in range(len(sequences))}
        async with aclosing(self._pieces(sequences, request.stops())) as pieces:
            async for at, text in pieces:
                delta = {} if text is None else {**roles.pop(at, {}), "content": text}
                reason = sequences[at].finish_reason if text is None else None
                yield event(choices=[{"index": at, "delta": delta, "finish_reason": reason}])
        if request.stream_options.include_usage:
            yield event(choices=[], usage=usage(sequences))
        yield "data: [DONE]\n\n"

    @api.get("/v1/models")
    async def models(self):
        model = {"id": self.model.name, "object": "model", "created": self._started_at}
        return {"object": "list", "data": [{**model, "owned_by": self.model.name.split("/")[0]}]}

    @api.post("/v1/chat/completions")
    async def complete(self, request: Request):
        prompt = self.model.prompt(request.model_dump()["messages"])
        room = MOST_TOKENS - len(prompt)
        if room < (request.max_tokens or 1):
            why = f"The prompt has {len(prompt)} tokens, and {MOST_TOKENS} fit with the answer."
            return bad_request(f"{why} Shorten it, or lower max_tokens.")
        seeds, most = random.Random(request.seed), request.max_tokens or room
        chances = (torch.Generator().manual_seed(seeds.getrandbits(63)) for _ in range(request.n))
        sequences = [
            Sequence(prompt, most, request.temperature, request.top_p, each) for each in chances
        ]
        head = {"id": uuid.uuid4().hex, "created": int(time.time()), "model": self.model.name}
        if request.stream:
            events = self._events(sequences, request, head)
            return StreamingResponse(events, media_type="text/event-stream")
        messages = [{"role": "assistant", "content": ""} for _ in sequences]
        async with aclosing(self._pieces(sequences, request.stops())) as pieces:
            async for at, text in pieces:
                messages[at]["content"] += text or ""
        choices = [
            {"index": at, "message": messages[at], "finish_reason": each.finish_reason}
            for at, each in enumerate(sequences)
        ]
        return {**head, "object": "chat.completion", "choices": choices, "usage": usage(sequences)}


app = Chat.bind()
