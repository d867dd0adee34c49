"""The bodies of OpenAI's two completion routes, and the queries that they stand for.

Every field is implemented, refused, or listed here as having no bearing on the reply. A null is an absent field.
"""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from jaxedge.chat import values
from jaxedge.engine.query import Query
from jaxedge.engine.request import MAX_TOP_LOGPROBS, Sampling
from jaxedge.errors import RequestError

# Labels and hints for a hosted service.
METADATA = frozenset(
    {
        *("model", "user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
        *("prompt_cache_key", "promptCacheKey", "prompt_cache_retention", "cache_control"),
        *("id", "chat_id", "session_id", "request_id", "keep_alive"),
    }
)

# Options that are not implemented, with the values that ask for what happens anyway.
ONLY_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none",),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "cache_prompt": (True,),
    "min_tokens": (0,),
    "typical_p": (1,),
}

_Limit = Annotated[int, Field(ge=-1, lt=2**63)]  # -1 is llama.cpp's "no limit"
_Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    include_usage: bool | None = None
    continuous_usage_stats: Literal[False] | None = None
    include_obfuscation: Literal[False] | None = None


class Body(BaseModel):
    """What the two routes share."""

    model_config = ConfigDict(strict=True, extra="forbid")

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    stop: str | list[str] = []
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    temperature: float | None = None
    top_k: Annotated[int, Field(lt=2**31)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        fields = {name: value for name, value in given.items() if value is not None and name not in METADATA}
        for name, neutral in ONLY_NEUTRAL.items():
            if name in fields and fields.pop(name) not in neutral:
                raise RequestError(f"{name} is not supported, other than as {values.compact(neutral[0])}", name)
        try:
            return cls.model_validate({name: _whole(value) for name, value in fields.items()})
        except ValidationError as error:
            raise _refusal(error) from error

    @abstractmethod
    def query(self) -> Query:
        """What the body asks of the engine."""

    def _shared(self) -> dict[str, Any]:
        if not all(token.isascii() and token.isdigit() and len(token) < 10 for token in self.logit_bias):
            raise RequestError("the keys of logit_bias must be token ids", "logit_bias")
        sampling = Sampling(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repeat_penalty if self.repetition_penalty is None else self.repetition_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
            seed=self.seed,
        )
        name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        if (limit := getattr(self, name)) == 0:
            raise RequestError(f"{name} must be at least 1", name)
        return {
            "sampling": sampling,
            "max_tokens": None if limit == -1 else limit,
            "stop": self.stop,
            "ignore_eos": self.ignore_eos,
            "cache_salt": self.cache_salt,
        }


class ChatBody(Body):
    messages: list[Any]  # the engine checks messages and tools, for its Python callers too
    tools: list[Any] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def query(self) -> Query:
        if self.tool_choice not in ("auto", "none"):
            raise RequestError("tool_choice must be 'auto' or 'none': a call cannot be forced", "tool_choice")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        switch = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return Query(
            messages=self.messages,
            tools=self.tools if self.tool_choice == "auto" else None,
            parallel_tool_calls=self.parallel_tool_calls,
            logprobs=self.top_logprobs if self.logprobs else None,
            reasoning=self.reasoning_effort,
            chat_template_kwargs=switch | self.chat_template_kwargs,
            **self._shared(),
        )


class CompletionBody(Body):
    prompt: str | list[Any]
    logprobs: _Alternatives | None = None

    def query(self) -> Query:
        prompt = self.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]  # a batch of one
        if isinstance(prompt, list) and not set(map(type, prompt)) <= {int}:
            raise RequestError("prompt must be one text or one list of token ids; send a batch one by one", "prompt")
        return Query(prompt=prompt, logprobs=self.logprobs, **self._shared())


def _whole(value: Any) -> Any:
    """JSON has one kind of number, so 20.0 will do for 20."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _refusal(error: ValidationError) -> RequestError:
    problems = error.errors(include_url=False, include_input=False)
    first = problems[0]
    name = str(first["loc"][0])[:100]
    path = ".".join(map(str, first["loc"]))[:100] if name == "stream_options" else name
    if first["type"] == "extra_forbidden":
        return RequestError(f"{path} is not supported", name)
    if first["type"] == "missing":
        return RequestError(f"{path} is required", name)
    wanted = dict.fromkeys(problem["msg"] for problem in problems if problem["loc"][0] == first["loc"][0])
    return RequestError(f"{path}: {' or '.join(wanted).replace('or Input should be', 'or')}", name)
