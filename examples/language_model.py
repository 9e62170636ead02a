"""A small causal language model that advances many sequences in one pass. Needs "models".

Their new tokens are laid end to end, so nothing is padded. Only attention treats them one by one,
each with a key-value cache of its own. So a sequence can join or leave at any step.
"""

from dataclasses import dataclass, field
from itertools import accumulate

import torch
import transformers

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For a model that was not tuned to chat.
_PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


@dataclass(eq=False)
class Sequence:
    """A prompt, and the tokens that have followed it."""

    prompt: list[int]
    most_tokens: int
    temperature: float = 0
    top_p: float = 1
    # Its own source of chance, so that a seed gives the same text whoever shares its steps.
    chance: torch.Generator | None = None
    output: list[int] = field(default_factory=list)
    # By layer: the keys and values of the tokens that the model has read. None once it is freed.
    cache: dict[int, torch.Tensor] | None = field(default_factory=dict)
    finish_reason: str | None = None

    @property
    def unread(self) -> list[int]:
        return self.output[-1:] or self.prompt

    def free(self) -> None:
        """Its step may still be running on the model's thread, and would refill an empty cache."""
        self.cache = None


def _attention(layer, queries, keys, values, _mask, *, sequences, scaling, **_):
    counts, outputs = [len(each.unread) for each in sequences], []
    parts = queries.split(counts, dim=2), torch.stack([keys, values]).split(counts, dim=3)
    for sequence, query, new in zip(sequences, *parts, strict=True):
        if (cache := sequence.cache) is None:
            cache = {}
        earlier = cache.get(layer.layer_idx)
        known = torch.cat([new] if earlier is None else [earlier, new], dim=3)
        cache[layer.layer_idx] = known
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                query, *known, is_causal=earlier is None, scale=scaling, enable_gqa=True
            )
        )
    return torch.cat(outputs, dim=2).transpose(1, 2), None


def _nucleus(logits: torch.Tensor, temperature: float, top_p: float) -> torch.Tensor:
    """Keeps the likeliest tokens, until their chances add up to `top_p`."""
    ordered, order = logits.sort(descending=True)
    chances = ((ordered - ordered[0]).double() / temperature).softmax(0)
    return logits.index_fill(0, order[1:][chances.cumsum(0)[:-1] >= top_p], -torch.inf)


transformers.AttentionInterface.register("by_sequence", _attention)


class LanguageModel:
    def __init__(self, repository: str = REPOSITORY) -> None:
        self.name = repository
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
        self.tokenizer.chat_template = self.tokenizer.chat_template or _PLAIN_TEMPLATE
        self.stop_token = self.tokenizer.eos_token_id
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            repository, dtype=torch.float32, attn_implementation="by_sequence"
        )

    def prompt(self, messages: list[dict[str, str]]) -> list[int]:
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    @torch.inference_mode()
    def advance(self, sequences: list[Sequence]) -> list[int]:
        """Gives each sequence its next token."""
        tokens, positions = [], []
        for each in sequences:
            length = len(each.prompt) + len(each.output)
            tokens += each.unread
            positions += range(length - len(each.unread), length)
        ends = torch.tensor([*accumulate(len(each.unread) for each in sequences)])
        logits = self._model(
            input_ids=torch.tensor([tokens]),
            position_ids=torch.tensor([positions]),
            logits_to_keep=ends - 1,
            use_cache=False,
            sequences=sequences,
        ).logits[0]
        return [self._extend(each, row) for each, row in zip(sequences, logits, strict=True)]

    def _extend(self, sequence: Sequence, logits: torch.Tensor) -> int:
        if sequence.temperature:
            if sequence.top_p < 1:
                logits = _nucleus(logits, sequence.temperature, sequence.top_p)
            # The Gumbel-max trick, in a form that no temperature can overflow.
            noise = torch.empty_like(logits).exponential_(generator=sequence.chance).log()
            logits = logits - sequence.temperature * noise
        sequence.output.append(token := int(logits.argmax()))
        if token == self.stop_token:
            sequence.finish_reason = "stop"
        elif len(sequence.output) == sequence.most_tokens:
            sequence.finish_reason = "length"
        return token
