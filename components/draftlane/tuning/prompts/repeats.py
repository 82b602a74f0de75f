"""Counts each answer once, although every later request of its conversation sends it again. Pure."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace

from draftlane.tuning.prompts.prompt import Conversation

log = logging.getLogger(__name__)


def without_repeats(conversations: Sequence[Conversation]) -> list[Conversation]:
    """An answer belongs to the records that end with it, or else to the first that holds it.

    Two requests can get the same answer, so equal records are one only if they also have the same id.
    """
    keys = [(each.trace or number, _key(each, each.answers[-1])) for number, each in enumerate(conversations)]
    distinct = list(dict(zip(keys, conversations, strict=True)).values())
    owners = {_key(each, len(each.messages) - 1): each for each in distinct}
    kept = []
    for each in distinct:
        last = len(each.messages) - 1
        own = [at for at in each.answers if at == last or owners.setdefault(_key(each, at), each) is each]
        if own:
            kept.append(replace(each, answers=own))
    turns = sum(message["role"] == "assistant" for each in conversations for message in each.messages)
    if history := turns - sum(len(each.answers) for each in kept):
        log.info("%d assistant turns are a request's history or a repeat, and are not replayed", history)
    return kept


def _key(conversation: Conversation, index: int) -> Hashable:
    """Clients drop thinking and old turns, so it has only the visible answer and the turn before it."""
    answer, asked = conversation.messages[index], conversation.messages[max(index - 1, 0)]
    calls = [call["id"] or call["function"] for call in answer.get("tool_calls", ())]
    return asked["content"], answer["content"].rpartition("</think>")[2].strip(), str(calls)
