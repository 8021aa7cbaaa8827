"""Serve the embedding model of embed.py over HTTP, with no replica until a request comes.

    pip install huggingface-hub numpy onnxruntime 'tokenizers>=1'
    python examples/serve_embeddings.py --users bob

A request is a JSON string, and its answer is that text's vector. The first run downloads the model from Hugging Face.
"""

import argparse

from embed import download, embed, load

import taskyard

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--users", nargs="*", default=[], help="who else may send it requests")
parser.add_argument("--keep", default="5m", help="how long a replica stays after it was needed (default: 5m)")
arguments = parser.parse_args()

model = taskyard.context(mem="1G", keep=arguments.keep)(load)(*download())
service = taskyard.Client().serve(
    embed, model, name="embed", replicas="0-2", batch=16, per_replica=4, users=arguments.users
)
print(service.url or "taskyard forward embed")
