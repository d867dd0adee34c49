"""Token counts made by the client, as MLPerf's harness makes them."""

from contextlib import suppress

from jaxedge.chat import Tokenizer, values
from jaxedge.chat.prompt import Prompter
from jaxedge.errors import JaxedgeError, RequestError

from .exchange import Json


class Counter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.template is None:
            raise JaxedgeError("counting tokens needs a tokenizer with a chat template")
        self._tokenizer, self._prompter = tokenizer, Prompter(tokenizer)
        self._frame = self._framed({"role": "assistant", "content": ""})

    def prompt(self, body: Json) -> int | None:
        try:
            variables = body.get("chat_template_kwargs")
            return len(self._prompter.chat(body["messages"], body.get("tools"), variables=variables).ids)
        except RequestError:  # the server's template may be another
            return None

    def reply(self, message: Json) -> int:
        """What the message adds to the template, which leaves out the token that ends the turn."""
        calls, content = message.get("tool_calls") or [], message.get("content")
        if not calls and not message.get("reasoning_content") and isinstance(content, str):
            return len(self._tokenizer.encode(content))
        with suppress(ValueError):
            for call in calls:
                if isinstance(arguments := call["function"].get("arguments"), str):
                    values.parse(arguments)
            return max(self._framed(message) - self._frame, 0)
        # A template cannot show a call that was cut off, or one that lost its name with the first delta.
        parts = content, message.get("reasoning_content"), values.compact(calls)
        return len(self._tokenizer.encode("\n".join(part for part in parts if part and isinstance(part, str))))

    def _framed(self, message: Json) -> int:
        return len(self._prompter.chat([{"role": "user", "content": ""}, message]).ids)
