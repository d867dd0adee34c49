import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxedge.chat import Tokenizer
from jaxedge.chat.text import Detokenizer, StopStrings
from jaxedge.errors import CheckpointError, RequestError
from tests.chat.qwen import PARROT
from tests.chat.scripted import parrot_tokenizer, user


@pytest.fixture
def folder(tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(PARROT / name, tmp_path)
    return tmp_path


def configure(folder, **entries):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def rendered(tokenizer, tools=None):
    return tokenizer.template.render([user("Hi")], tools)


def test_padding_ids_have_no_text():
    tokenizer = parrot_tokenizer()
    assert (tokenizer.size, tokenizer.eos_id) == (499, 492)
    assert tokenizer.decode([32, 505, 492]) == "A<|im_end|>"
    assert tokenizer.token_bytes(505) == b""


def test_a_lone_surrogate_is_refused():
    with pytest.raises(RequestError, match="surrogate"):
        parrot_tokenizer().encode("a\ud800")


def test_files_saved_on_windows_read_like_clean_ones(folder):
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    tokenizer, clean = Tokenizer.from_folder(folder), parrot_tokenizer()
    assert tokenizer.encode(rendered(tokenizer)) == clean.encode(rendered(clean))


def test_every_home_of_a_template_is_read(folder):
    (folder / "chat_template.jinja").unlink()
    assert Tokenizer.from_folder(folder).template is None
    configure(folder, chat_template="config{{ eos_token }}")
    assert rendered(Tokenizer.from_folder(folder)) == "config<|im_end|>"
    configure(folder, chat_template=[{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "no"}])
    assert [rendered(Tokenizer.from_folder(folder), tools) for tools in (None, [{}])] == ["no", "tools"]
    (folder / "chat_template.json").write_text('{"chat_template": "json"}')
    assert rendered(Tokenizer.from_folder(folder)) == "json"


def test_tokens_that_only_the_config_lists_are_added(folder):
    configure(folder, added_tokens_decoder={"499": {"content": "<|audio|>", "special": True}})
    tokenizer = Tokenizer.from_folder(folder)
    assert (tokenizer.size, tokenizer.encode("<|audio|>"), tokenizer.controls["<|audio|>"]) == (500, [499], 499)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", '{"model": ', "not valid JSON"),
        ("tokenizer.json", "{}", "usable tokenizer"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"499": {}}}', "lacks 'content'"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"700": {"content": "<far>"}}}', "id 700"),
        ("chat_template.jinja", "a\n{% if %}", "line 2"),
        ("chat_template.jinja", "", "must hold a chat template"),
    ],
)
def test_a_bad_file_is_named(folder, name, content, cause):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(CheckpointError, match=cause):
        Tokenizer.from_folder(folder)


@given(st.lists(st.integers(0, 511), max_size=20))
def test_detokenizing_one_by_one_equals_decoding(ids):
    detokenizer = Detokenizer(parrot_tokenizer())
    assert "".join(map(detokenizer.feed, ids)) + detokenizer.finish() == parrot_tokenizer().decode(ids)


def test_a_character_is_held_until_it_is_whole():
    assert list(map(Detokenizer(parrot_tokenizer()).feed, parrot_tokenizer().encode("🎉"))) == ["", "", "", "🎉"]


def test_a_sentencepiece_vocabulary():
    pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": 1, "content": "<s>", "special": True}],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {piece: number for number, piece in enumerate(pieces)},
            "merges": [["▁", "a"]],
        },
    }
    tokenizer = Tokenizer(spec, {"bos_token": "<s>"})
    ids = tokenizer.encode("a é")
    assert "".join(map(Detokenizer(tokenizer, continues=False).feed, ids)) == "a é"
    assert "".join(map(Detokenizer(tokenizer, continues=True).feed, ids)) == " a é"
    assert tokenizer.encode("a é", framed=True) == [1, *ids]
    assert tokenizer.encode("<s>a", framed=True).count(1) == 1


@given(st.lists(st.text("ab", max_size=4), max_size=8), st.lists(st.text("ab", max_size=4), max_size=3))
def test_text_ends_at_the_first_stop_string_to_be_completed(pieces, stops):
    text, watcher = "".join(pieces), StopStrings(stops)
    ends = (text[:end] for end in range(len(text) + 1))
    cuts = ([len(head) - len(stop) for stop in stops if stop and head.endswith(stop)] for head in ends)
    expected = next((text[: min(found)] for found in cuts if found), text)
    assert "".join(map(watcher.feed, pieces)) + watcher.finish() == expected
