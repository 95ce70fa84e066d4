"""Sends an audio file through the pipeline, then waits for the explainer's result."""

import argparse
import base64
import json
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

EXPLAINER_TIMEOUT_S = 120


def fetch(url, body=None):
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request) as reply:
            return json.load(reply), reply.headers
    except urllib.error.HTTPError as error:
        sys.exit(f"{url} answered {error.code}: {error.read().decode()}")
    except OSError as error:
        sys.exit(f"no answer from {url}: {error}")


def first_elements(response):
    return {output["name"]: output["data"][0] for output in response["outputs"]}


def infer(pipeline, audio):
    speech = {
        "name": "args",
        "datatype": "BYTES",
        "shape": [1],
        "parameters": {"content_type": "base64"},
        "data": [base64.b64encode(audio).decode()],
    }
    response, headers = fetch(f"{pipeline}/infer", {"inputs": [speech]})
    outputs = first_elements(response)
    return outputs["transcript"], json.loads(outputs["sentiment"]), headers["Pyruntime-Request-Id"]


def explanation(pipeline, request_id):
    deadline = time.monotonic() + EXPLAINER_TIMEOUT_S
    while time.monotonic() < deadline:
        page, _ = fetch(f"{pipeline}/results?step=explainer&request_id={request_id}")
        for result in page["results"]:
            if "error" in result:
                sys.exit(result["error"])
            return json.loads(first_elements(result["response"])["explanation"])
        time.sleep(0.1)
    sys.exit(f"the explainer gave no result in {EXPLAINER_TIMEOUT_S} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", nargs="?", type=Path, default=Path(__file__).parent / "review.wav")
    parser.add_argument("--url", default="127.0.0.1:8000", help="host:port (default: %(default)s)")
    args = parser.parse_args()
    try:
        audio = args.audio.read_bytes()
    except OSError as error:
        parser.error(f"{args.audio}: {error.strerror}")

    pipeline = f"http://{args.url}/v2/pipelines/speech-to-sentiment"
    transcript, sentiment, request_id = infer(pipeline, audio)
    print(f"transcript: {transcript}")
    print(f"sentiment:  {sentiment['label']} ({sentiment['score']:.4f})", flush=True)
    explained = explanation(pipeline, request_id)
    print(f"each word's weight toward {explained['label']}:")
    for one in explained["words"]:
        print(f"{one['attribution']:7.2f}  {one['word']}")


if __name__ == "__main__":
    main()
