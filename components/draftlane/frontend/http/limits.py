"""What the frontend takes from its clients. Each field is a flag of the same name."""

from dataclasses import dataclass, field
from typing import Any

PROMPT_BYTES_PER_TOKEN = 16
"""Text has about four."""
MIN_PROMPT_BYTES = 2**18
OVERFLOWING_PROMPT_BYTES = 2**22
"""For a prompt that is only counted, or is cut to fit."""
MAX_HEADER_BYTES = 2**16
MAX_PHRASE_BYTES = 2**15
"""For stops and bad words, which a worker tokenises or searches for while its other streams wait."""
MAX_STOP_STRINGS = 32
MAX_ENTRIES = {"stop": MAX_STOP_STRINGS, "stop_sequences": MAX_STOP_STRINGS, "tools": 1536}
MAX_ENTRIES |= {"logit_bias": 2**15, "stop_token_ids": 2**12, "allowed_token_ids": 2**18}
"""A worker unpacks these while its other streams wait. The last is as long as the largest vocabularies."""
MAX_ENTRIES |= {"tokens": 2**19}
"""For `/detokenize`. The tokenizer decodes them in one call, which holds the interpreter's lock."""
VALUES_PER_ITEM = 8
"""A prompt of token ids has many numbers, and those cost less than items."""


def _limit(default: int | None, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = _limit(2**24, "the size of a request's body")
    max_json_depth: int = _limit(64, "how deep its JSON may nest")
    max_json_items: int = _limit(250_000, "the strings, arrays and objects in it")
    max_prompt_bytes: int | None = _limit(
        None, f"refused without tokenising; default: {PROMPT_BYTES_PER_TOKEN} for each token of context"
    )
    max_prediction_bytes: int = _limit(2**19, "the text of a `prediction`, in UTF-8")
    max_schema_bytes: int = _limit(2**19, "the schema, grammar or choices of a structured output")
    max_images: int = _limit(64, "in one request")
    max_image_bytes: int = _limit(10 * 2**20, "the file of one image")
    max_image_pixels: int = _limit(2**26, "in all the images of a request")
    max_choices: int = _limit(128, "`n` times the number of prompts")
    max_prompt_logprobs: int = _limit(
        2**16, "prompt tokens, times one more than `prompt_logprobs`, times `n`"
    )
    max_answer_logprobs: int = _limit(2**18, "in an answer that is not streamed, with those of other tokens")
    max_requests: int = _limit(4096, "in flight, waiting or running; one more gets a 429")
    max_held_bytes: int | None = _limit(
        None, "the memory that requests in flight may hold; default: half of what is free at the start"
    )
    client_timeout: int = _limit(60, "seconds for a request to arrive, and that a client may stop reading")
    drain_delay: int | None = _limit(
        None, "seconds to go on serving after SIGTERM, while load balancers notice; default: none"
    )

    def prompt_bytes(self, context_length: int, may_overflow: bool) -> int:
        least = OVERFLOWING_PROMPT_BYTES if may_overflow else MIN_PROMPT_BYTES
        return self.max_prompt_bytes or max(PROMPT_BYTES_PER_TOKEN * context_length, least)
