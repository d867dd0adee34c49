"""Makes tests/data/gguf with llama.cpp's converter and quantizer, and records llama.cpp's answer for the quantized one.

That answer is for the file's twin in float32, since llama.cpp rounds the inputs of quantized matrices.
Needs the converter's packages:  python tests/loading/ask_llama_cpp.py LLAMA_SOURCE LLAMA_BIN
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

DATA = Path(__file__).parents[1] / "data"
OUT, PORT = DATA / "gguf", 8199
# The converter knows pre-tokenizers by the hash of a sample's ids, which a tiny vocabulary changes.
CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "qwen35"
sys.argv = [sys.argv[1] + "/convert_hf_to_gguf.py", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def convert(source, model, out, *options):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(model, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("golden*", "README.md"))
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            shutil.copy(DATA / "parrot" / name, folder)
        command = [sys.executable, "-c", CONVERT, source, folder, "--outfile", out, "--outtype", "bf16", *options]
        subprocess.run([*command, "--model-name", model.name], check=True)


def logprobs(binaries, model, ids, rows):
    options = ["--port", str(PORT), "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "512"]
    with subprocess.Popen([binaries / "llama-server", "-m", model, *options]) as server:
        time.sleep(5)
        answers = np.zeros((len(rows), 512), np.float32)
        for answer, row in zip(answers, rows, strict=True):
            body = {"prompt": ids[: row + 1].tolist(), "n_predict": 1, "n_probs": 512, "cache_prompt": False}
            body |= {"logit_bias": [[ord("A") - 33, 100]]}  # a whole character, so that the server reports on it
            with urllib.request.urlopen(f"http://127.0.0.1:{PORT}/completion", json.dumps(body).encode()) as reply:
                for entry in json.load(reply)["completion_probabilities"][0]["top_logprobs"]:
                    answer[entry["id"]] = entry["logprob"]
        server.terminate()
    return answers


def main(source, binaries):
    OUT.mkdir(exist_ok=True)
    convert(source, DATA / "oracle/experts", OUT / "experts.gguf", "--no-mtp", "--fuse-gate-up-exps", "--fuse-qkv")
    convert(source, DATA / "oracle/llama-linear", OUT / "llama-linear.gguf")
    with tempfile.TemporaryDirectory() as folder:
        plain, quantized, twin = Path(folder, "plain.gguf"), OUT / "parrot-Q4_K_M.gguf", Path(folder, "twin.gguf")
        convert(source, DATA / "parrot", plain)
        subprocess.run([binaries / "llama-quantize", plain, quantized, "Q4_K_M"], check=True)
        subprocess.run([binaries / "llama-quantize", "--allow-requantize", quantized, twin, "F32"], check=True)
        ids = load_file(DATA / "parrot/golden.safetensors")["noise_ids"][:40]
        rows = np.array([0, 9, 24, 39], np.int32)
        answer = {"ids": ids, "rows": rows, "logprobs": logprobs(binaries, twin, ids, rows)}
        save_file(answer, OUT / "parrot-Q4_K_M.safetensors")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
