"""Learns a byte-level BPE tokenizer with Qwen's pipeline. The `tokenizers` package has had no trainer since 1.0."""

import collections
import heapq
import itertools
import unicodedata
from collections.abc import Iterable
from typing import Any

import regex

from jaxedge.chat.tokenizer import BYTE_OF_CHARACTER
from jaxedge.errors import JaxedgeError
from jaxedge.loading.gguf.vocabulary import PATTERNS

PATTERN = PATTERNS["qwen35"]
CONTROLS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
MARKUP = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
ADDED = CONTROLS + MARKUP
LONGEST_WORD = 256  # characters; a longer one is data rather than language, and slow to merge

Pair = tuple[str, str]


def learn_tokenizer(texts: Iterable[str], size: int) -> dict[str, Any]:
    """The content of a tokenizer.json with up to `size` tokens. As in Qwen's, the added tokens come last."""
    if size < 256 + len(ADDED):
        raise JaxedgeError(f"vocab_size must be at least {256 + len(ADDED)}, for the bytes and the markup, not {size}")
    spelling = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
    words = collections.Counter(
        word.encode().decode("latin-1").translate(spelling)
        for text in texts
        for piece in regex.split("|".join(map(regex.escape, ADDED)), text)
        for word in regex.findall(PATTERN, unicodedata.normalize("NFC", piece))
        if len(word) <= LONGEST_WORD
    )
    vocab = {character: number for number, character in enumerate(BYTE_OF_CHARACTER)}
    merges = []
    for pair in _merges(words):
        if len(vocab) == size - len(ADDED):
            break
        merges.append(pair)
        vocab.setdefault("".join(pair), len(vocab))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": PATTERN}, "behavior": "Isolated", "invert": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, **flags, "special": token in CONTROLS}
            for number, token in enumerate(ADDED, len(vocab))
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def _merges(counts: dict[str, int]) -> Iterable[Pair]:
    """The commonest pair of neighbouring tokens, again and again, each after the one before has been merged."""
    words = {word: list(word) for word in counts}
    pairs: collections.Counter[Pair] = collections.Counter()
    homes: dict[Pair, set[str]] = collections.defaultdict(set)

    def tally(word: str, sign: int) -> Iterable[Pair]:
        for pair in (found := list(itertools.pairwise(words[word]))):
            pairs[pair] += sign * counts[word]
            homes[pair].add(word)
        return found

    for word in words:
        tally(word, 1)
    queue = sorted((-count, pair) for pair, count in pairs.items())
    while queue:
        count, best = heapq.heappop(queue)
        if -count != pairs[best] or -count < 2:  # a later entry has its present count
            continue
        yield best
        changed: set[Pair] = set()
        for word in list(homes[best]):
            changed.update(tally(word, -1))
            words[word] = _merged(words[word], best)
            changed.update(tally(word, 1))
        for pair in changed:
            heapq.heappush(queue, (-pairs[pair], pair))


def _merged(tokens: list[str], pair: Pair) -> list[str]:
    merged: list[str] = []
    for token in tokens:
        if merged and (merged[-1], token) == pair:
            merged[-1] += token
        else:
            merged.append(token)
    return merged
