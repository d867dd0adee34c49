import json

import pytest

from jaxedge.checkpoints.starts import BLANK

SMALL = {
    "vocab_size": 300,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "layer_types": ["linear_attention"],
    "head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}


def conversation(number):
    call = {"function": {"name": "run", "arguments": '{"command": "ls"}'}}
    messages = [{"role": "user", "content": f"Task {number}."}]
    messages += [{"role": "assistant", "reasoning_content": "Look.", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "notes.txt"}, {"role": "assistant", "content": "One file."}]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "run"}}]}


def write_inputs(folder):
    config = json.loads((BLANK / "config.json").read_text())
    config["text_config"] |= SMALL
    (folder / "small.json").write_text(json.dumps(config))
    (folder / "chats.jsonl").write_text("".join(json.dumps(conversation(number)) + "\n" for number in range(5)))
    return folder


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))
