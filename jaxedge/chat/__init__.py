"""Messages to tokens, and tokens to text, reasoning and tool calls. Nothing here imports JAX."""

from jaxedge.chat.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
