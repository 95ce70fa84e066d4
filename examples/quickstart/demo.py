"""Starts a server on the quickstart's models, asks it to read a handwritten digit, and stops it."""

import argparse
import contextlib
import http.client
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
HOST = "127.0.0.1"
SHADES = " .:+#@"
REQUESTS = 500
START_SECONDS = 60


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


def is_ready(connection):
    try:
        connection.request("GET", "/v2/models/digits/ready")
        reply = connection.getresponse()
        reply.read()
    except OSError:
        connection.close()
        return False
    return reply.status == 200


@contextlib.contextmanager
def running_server():
    """Yields an HTTP connection. The server's log is shown only if it does not start."""
    http_port, grpc_port, metrics_port = free_ports(3)
    command = [sys.executable, "-m", "pyruntime.serve", f"--model-repository={HERE / 'models'}"]
    command += [f"--http-port={http_port}", f"--grpc-port={grpc_port}"]
    command += [f"--metrics-port={metrics_port}"]
    connection = http.client.HTTPConnection(HOST, http_port, timeout=10)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=HERE) as server,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready(connection):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"The server did not start:\n{log.read()}")
                time.sleep(0.05)
            yield connection
        finally:
            connection.close()
            server.terminate()


def infer(connection, body):
    """The ensemble's outputs, and the seconds that they took to come."""
    start = time.perf_counter()
    connection.request("POST", "/v2/models/digits/infer", body)
    reply = connection.getresponse()
    content = reply.read()
    seconds = time.perf_counter() - start
    if reply.status != 200:
        sys.exit(f"The server answered {reply.status}: {content.decode()}")
    return {out["name"]: out["data"][0] for out in json.loads(content)["outputs"]}, seconds


def drawing(image):
    levels = np.rint(image / image.max() * (len(SHADES) - 1)).astype(int)
    return "\n".join("    " + "".join(SHADES[level] * 2 for level in row) for row in levels)


def main():
    with np.load(HERE / "held_out.npz") as held_out:
        images, digits = held_out["images"], held_out["digits"]
    choices = f"0 to {len(images) - 1}"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=int, nargs="?", default=0, help=f"which digit, {choices}")
    sample = parser.parse_args().sample
    if sample not in range(len(images)):
        parser.error(f"there is no sample {sample}; pick one from {choices}")

    image = images[sample]
    tensor = {"name": "IMAGE", "datatype": "UINT8", "shape": [1, 8, 8], "data": [image.tolist()]}
    body = json.dumps({"inputs": [tensor]}).encode()

    print("Serving the ensemble 'digits': preprocess -> classifier -> labels", flush=True)
    with running_server() as connection:
        print(f"\nA handwritten {digits[sample]} that the classifier was not trained on:\n")
        print(drawing(image))
        answer, _ = infer(connection, body)
        print(f"\nAnswer:  {answer['LABEL']} ({answer['CONFIDENCE']:.1%} confident)")
        median = statistics.median(infer(connection, body)[1] for _ in range(REQUESTS))
        print(f"Latency: {median * 1000:.2f} ms (median of {REQUESTS} HTTP requests from Python)")


if __name__ == "__main__":
    main()
