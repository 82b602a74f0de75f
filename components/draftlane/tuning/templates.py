"""What a chat template expects of a message, where a tool renders it without a server. Pure."""

from draftlane.tuning.prompts import Message
from draftlane.tuning.prompts.messages import from_json_text


def with_parsed_arguments(message: Message) -> Message:
    """A template takes a tool call's arguments as an object. A model may write some that do not parse."""
    calls = [
        call | {"function": call["function"] | {"arguments": from_json_text(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
