"""Embed the docstrings of Python's own library, with a model that stays loaded on two workers.

    pip install huggingface-hub numpy onnxruntime 'tokenizers>=1'
    taskyard server restart --no-worker
    taskyard worker --name a --cpus 1 &
    taskyard worker --name b --cpus 1 &
    python examples/embed.py vectors.npy

It also runs on the automatic worker alone. The first run downloads the model from Hugging Face.
"""

import argparse
import os
import re
import sysconfig
from collections import Counter
from functools import partial
from pathlib import Path

import numpy
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Padding, Tokenizer, Truncation

import taskyard

MODEL = "Xenova/all-MiniLM-L6-v2"
TEXTS_IN_A_CALL = 32
QUESTION = "How do I delete a folder and everything in it?"

Model = tuple[CompiledTokenizer, onnxruntime.InferenceSession]


def download() -> tuple[str, str]:
    return hf_hub_download(MODEL, "tokenizer.json"), hf_hub_download(MODEL, "onnx/model.onnx")


def load(tokenizer_path: str, weights_path: str) -> Model:
    print("loading the model")
    tokenizer = Tokenizer.from_file(tokenizer_path)
    tokenizer.padding, tokenizer.truncation = Padding(), Truncation(max_length=256)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # a call has one CPU
    return tokenizer.compile(), onnxruntime.InferenceSession(weights_path, options)


def embed(model: Model, texts: list[str]) -> numpy.ndarray:
    """For each text, the mean of its tokens' vectors, scaled to length 1."""
    tokenizer, session = model
    encoded = tokenizer.encode_batch(texts)
    ids, mask = numpy.array([each.ids for each in encoded]), numpy.array([each.attention_mask for each in encoded])
    tokens = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)})[0]
    sums = (tokens * mask[:, :, None]).sum(axis=1, dtype=numpy.float32)
    return sums / numpy.linalg.norm(sums, axis=1, keepdims=True)


def embed_and_say_where(model: Model, texts: list[str]) -> tuple[numpy.ndarray, str]:
    return embed(model, texts), os.environ["TASKYARD_WORKER"]


def docstrings(most: int) -> list[str]:
    """Their first lines, shortest first, so that the texts of one call need little padding."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = sorted(library.glob("*.py")) + sorted(library.glob("*/*.py"))
    found = (line for path in paths for line in re.findall(rb':\n +"""([A-Z][ -!#-~]{20,})', path.read_bytes()))
    return sorted([line.decode() for line in dict.fromkeys(found)][:most], key=len)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the .npy file for the vectors")
    parser.add_argument("--texts", type=int, default=3000, help="the most texts to embed (default: 3000)")
    arguments = parser.parse_args()

    texts = docstrings(arguments.texts)
    batches = [texts[at : at + TEXTS_IN_A_CALL] for at in range(0, len(texts), TEXTS_IN_A_CALL)]
    model = taskyard.context(mem="1G", max_replicas=2)(load)(*download())  # nothing is loaded in this process
    taskyard.Client().deploy(model, replicas=2)
    with taskyard.Executor() as pool:
        parts, workers = zip(*pool.map(partial(embed_and_say_where, model), batches), strict=True)
        (question,) = pool.submit(embed, model, [QUESTION]).result()

    vectors = numpy.concatenate(parts)
    numpy.save(arguments.output, vectors)
    print(f"{len(vectors)} vectors of {vectors.shape[1]} numbers")
    for worker, calls in sorted(Counter(workers).items()):
        print(f"worker {worker} ran {calls} calls")
    print(f"nearest to {QUESTION!r}: {texts[(vectors @ question).argmax()]}")


if __name__ == "__main__":
    main()
