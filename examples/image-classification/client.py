"""Sends image files with tritonclient, and prints what each most likely shows."""

import argparse
import sys
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

PROTOCOLS = {
    "grpc": (tritonclient.grpc, "127.0.0.1:8001"),
    "http": (tritonclient.http, "127.0.0.1:8000"),
}


def classify(protocol, client, data):
    image = protocol.InferInput("IMAGE", [1, 1], "BYTES")
    image.set_data_from_numpy(np.array([[data]], dtype=object))
    result = client.infer("classify", [image])
    return zip(result.as_numpy("SCORES")[0], result.as_numpy("LABELS")[0], strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--protocol", choices=PROTOCOLS, default="grpc")
    parser.add_argument("--url", help="host:port (default: the protocol's port on this machine)")
    args = parser.parse_args()

    protocol, default_url = PROTOCOLS[args.protocol]
    with protocol.InferenceServerClient(args.url or default_url) as client:
        for path in args.images:
            try:
                guesses = classify(protocol, client, path.read_bytes())
            except (InferenceServerException, OSError) as error:
                sys.exit(f"no labels for {path}: {error}")
            print(path)
            for score, label in guesses:
                print(f"{score:6.2f}  {label.decode()}")


if __name__ == "__main__":
    main()
