"""`pyruntime check --draw`."""

import re

from checking import run_check
from drawn_graphs import HOSTILE, write_repository
from harness import ROOT, write_ensemble, write_model


def draw(repository, *flags):
    return run_check("--model-repository", repository, *flags)


def test_manuals_drawing_is_what_the_command_prints():
    drawn = draw(ROOT / "examples/quickstart/models", "--configs-only", "--draw", "digits")
    assert (drawn.returncode, drawn.stderr) == (0, "4 models, 0 errors, 0 warnings\n")
    assert f"```mermaid\n{drawn.stdout}```" in (ROOT / "docs/how-to/check.md").read_text("utf-8")


def test_every_dialect_is_drawn_and_no_name_can_be_read_as_markup(tmp_path):
    models, flags, _ = write_repository(tmp_path, "http://user:s3cret@127.0.0.1:1/far?s3cret")
    drawn = draw(models, *flags, "--configs-only", "--draw")
    assert drawn.returncode == 0, drawn.stderr
    lines = [line for text in re.findall(r'"(.*?)"', drawn.stdout) for line in text.split("<br>")]
    assert not [line for line in lines if re.search(r"[<>&`%#;*]", re.sub(r"#\d+;", "", line))]
    read = {re.sub(r"#(\d+);", lambda code: chr(int(code[1])), line) for line in lines}
    assert read >= {"ensemble lattice", "InferenceGraph routed", "Pipeline cyclic", HOSTILE}
    assert read >= {"100%", "if inputs", "outer join in 50000 ms", "http://127.0.0.1:1/far"}


def test_graph_with_errors_is_drawn_and_what_models_print_stays_out_of_it(tmp_path):
    write_model(tmp_path, "loud", 'backend: "python"', "print('a banner', flush=True)")
    steps = [("loud", {"X": "b"}, {"Y": "a"}), ("absent", {"X": "a"}, {"Y": "b"})]
    write_ensemble(tmp_path, "knot", steps)
    drawn = draw(tmp_path, "--draw")
    assert drawn.returncode == 1
    assert drawn.stdout.startswith("flowchart TD\n")
    assert 'g0n2 -->|"Y → b → X"| g0n1' in drawn.stdout
    assert "a banner" in drawn.stderr
    assert "form a cycle" in drawn.stderr


def test_unknown_graph_is_an_error_that_names_the_likely_one():
    drawn = draw(ROOT / "examples/quickstart/models", "--configs-only", "--draw", "digit")
    assert (drawn.returncode, drawn.stdout) == (1, "")
    assert "there is no graph named 'digit'; did you mean 'digits'?" in drawn.stderr
