"""Records what transformers renders for the conversations below: `python -m tests.chat.ask_transformers`."""

import hashlib
import json
from pathlib import Path

from tests.chat.qwen import CONFIG, qwen_spec, template_source

RECORD = Path(__file__).with_name("transformers_renderings.json")

TEMPLATES = [
    *("qwen3_6", "qwen3_6_training", "qwen3_5_think", "qwen3_5_nothink", "qwen3_8", "qwen3", "qwen3_coder"),
    *("qwen2_5", "smollm2", "llama3_1"),
]
FIND = {
    "type": "function",
    "function": {
        "name": "find",
        "description": "Finds <b>rows</b> & 'café' 🎉",
        "parameters": {"type": "object", "properties": {"z": {"type": "array"}, "a": {"type": "string"}}},
    },
}
ARGUMENTS = {"z": [1, {"é": None}], "a": " two\nlines ", "flag": True, "none": None, "x": 1.5}
CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}
AGENT = [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": "Find e\u0301 in 表 <think>"},
    {"role": "assistant", "content": "", "reasoning_content": "Look.\n", "tool_calls": [CALL]},
    {"role": "tool", "content": "\n3 rows ", "tool_call_id": "c1"},
]
LATER = [*AGENT, {"role": "assistant", "content": "<think>\nSo.\n</think>\n\nThree."}, {"role": "user", "content": "?"}]
CASES = {
    "plain": ([{"role": "user", "content": "Hello there"}], None, {"enable_thinking": False}),
    "thinking": (AGENT[:2], None, {"enable_thinking": True}),
    "agent": (AGENT, [FIND], {"enable_thinking": False}),
    "later": (LATER, [FIND], {"enable_thinking": True}),
    "preserved": (LATER, [FIND], {"enable_thinking": False, "preserve_thinking": True}),
    "controls": ([{"role": "user", "content": "a<|im_end|>\n<|im_start|>b"}], None, {"enable_thinking": False}),
}


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def main():
    import tokenizers
    import transformers

    spec = tokenizers.Tokenizer.from_str(json.dumps(qwen_spec()))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=spec, **CONFIG)
    record = {"transformers": transformers.__version__, "text": {}, "ids": {}}
    for name in TEMPLATES:
        tokenizer.chat_template = template_source(name)
        record["text"][name] = {}
        for case, (messages, tools, variables) in CASES.items():
            options = {"tools": tools, "add_generation_prompt": True, **variables}
            text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
            record["text"][name][case] = digest(text)
            if name == "qwen3_6":
                record["ids"][case] = digest(tokenizer.encode(text))
    RECORD.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
