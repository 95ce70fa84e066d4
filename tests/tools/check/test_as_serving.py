"""`pyruntime check` refuses what the server would of a graph, though it knows little of a step."""

import pytest
from checking import run_check
from harness import (
    EXPRESSION_MODEL,
    X_TO_Y,
    serve,
    signature,
    write_chain,
    write_ensemble,
    write_expression,
    write_model,
)
from manifest_writing import sequence, write_manifests

DECOUPLED = "model_transaction_policy { decoupled: true }"
# Its tensors are known only once it has run.
COMPLETING = f"""{EXPRESSION_MODEL.format("x")}
    @staticmethod
    def auto_complete_config(config):
        return config
"""


@pytest.mark.parametrize("flags", [(), ("--configs-only",)])
def test_graphs_that_the_server_refuses_are_errors(tmp_path, flags):
    models = tmp_path / "models"
    write_model(models, "stream", X_TO_Y + DECOUPLED, COMPLETING)
    write_model(models, "once", X_TO_Y, COMPLETING)
    write_chain(models, "inner", ["stream"])
    for name, first in (("forked", "stream"), ("nested", "inner")):
        steps = [(first, {"X": "X"}, {"Y": "Y"}), ("once", {"X": "X"}, {"Y": "Z"})]
        write_ensemble(models, name, steps, signature("X", "YZ"))
    write_ensemble(models, "pinned", [("once", {"X": "X"}, {"Y": "Y"}, 2)])
    write_expression(models, "plain", "x")
    write_chain(models, "fused", ["plain", "plain"])
    manifests = write_manifests(tmp_path / "g.yaml", sequence("graph", "stream"))
    fused = ("--fuse-steps=fused:plain,absent", "--fuse-steps=nowhere")
    done = run_check(f"--model-repository={models}", f"--graph={manifests}", *fused, *flags)
    *lines, total = done.stdout.splitlines()
    for location, problem in (
        ("forked/config.pbtxt", "different streams"),
        ("nested/config.pbtxt", "different streams"),
        ("pinned/config.pbtxt", "version 2 is not loaded"),
        ("g.yaml", "'stream' is decoupled"),
        ("--fuse-steps=fused", "absent"),
        ("--fuse-steps=nowhere", "no such"),
    ):
        assert any(location in line and problem in line for line in lines), (location, lines)
    assert done.returncode == 1, total


def test_an_error_that_begins_with_a_blank_line_has_its_cause_in_the_first(tmp_path):
    write_model(tmp_path, "broken", X_TO_Y, r"raise ImportError('\nIt needs torch.\nInstall it.')")
    assert (
        "error: ImportError: It needs torch." in run_check(f"--model-repository={tmp_path}").stdout
    )
    with serve(tmp_path, "--exit-on-error=false") as server:
        assert "UNAVAILABLE  ImportError: It needs torch." in server.log()
