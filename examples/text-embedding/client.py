"""Embeds sentences with tritonclient, and ranks the others by their similarity to the first."""

import argparse
import sys

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

PROTOCOLS = {
    "grpc": (tritonclient.grpc, "127.0.0.1:8001"),
    "http": (tritonclient.http, "127.0.0.1:8000"),
}
MAX_BATCH_SIZE = 32
SENTENCES = [
    "How do I reset my password?",
    "The recipe calls for two cups of flour.",
    "I forgot my login details and cannot sign in.",
    "Our train leaves at seven tomorrow.",
]


def embed(protocol, client, sentences):
    column = np.array([[sentence.encode()] for sentence in sentences], dtype=object)
    text = protocol.InferInput("TEXT", column.shape, "BYTES")
    text.set_data_from_numpy(column)
    return client.infer("embed", [text]).as_numpy("EMBEDDING")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--protocol", choices=PROTOCOLS, default="grpc")
    parser.add_argument("--url", help="host:port (default: the protocol's port on this machine)")
    args = parser.parse_args()
    sentences = args.sentences
    if len(sentences) < 2:
        parser.error("give at least two sentences to compare")

    protocol, default_url = PROTOCOLS[args.protocol]
    url = args.url or default_url
    batches = [sentences[i : i + MAX_BATCH_SIZE] for i in range(0, len(sentences), MAX_BATCH_SIZE)]
    try:
        with protocol.InferenceServerClient(url) as client:
            vectors = np.concatenate([embed(protocol, client, batch) for batch in batches])
    except (InferenceServerException, OSError) as error:
        sys.exit(f"no embeddings from {url}: {error}")

    print(sentences[0])
    similarities = vectors[1:] @ vectors[0]  # the cosine, since each vector has length 1
    for similarity, sentence in sorted(zip(similarities, sentences[1:], strict=True), reverse=True):
        print(f"{similarity:6.2f}  {sentence}")


if __name__ == "__main__":
    main()
