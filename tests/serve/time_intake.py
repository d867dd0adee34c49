"""Times the work outside the model on the agent replay: `python -m tests.serve.time_intake`.

That is everything from a body's bytes to a checked request. Each prompt is also compared with a full tokenization.
"""

import json
import statistics
import time
from importlib import metadata
from types import SimpleNamespace

from jaxedge.engine.generator import Generator
from jaxedge.serve.openai_requests import ChatBody
from jaxedge.serve.openai_routes import prepare
from tests.chat.qwen import qwen_tokenizer, replay_requests
from tests.chat.scripted import scripted_engine


def main():
    tokenizer = qwen_tokenizer()
    engine = scripted_engine(ctx=32768, tokenizer=tokenizer)
    unloaded = SimpleNamespace(ctx=32768, model=SimpleNamespace(config=SimpleNamespace(vocab_size=248320)))
    engine.generator.check = lambda request: Generator.check(unloaded, request)
    turns = []
    for request in replay_requests():
        data = json.dumps(request, ensure_ascii=False, separators=(",", ":")).encode()
        began = time.process_time()
        prompt = prepare(engine, ChatBody, data)[1].prompt
        turns.append((len(prompt.ids), 1000 * (time.process_time() - began)))
        assert list(prompt.ids) == tokenizer.encode(prompt.text)
    print(f"tokenizers {metadata.version('tokenizers')}; {sum(tokens for tokens, _ in turns):,} tokens")
    for least in (0, 26_000):
        times = [ms for tokens, ms in turns if tokens > least]
        median, worst = statistics.median(times), max(times)
        print(f"{len(times)} turns over {least} tokens: CPU time median {median:.1f} ms, worst {worst:.1f} ms")


if __name__ == "__main__":
    main()
