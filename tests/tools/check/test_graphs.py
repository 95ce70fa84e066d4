"""`python -m pyruntime.check --graph`."""

from checking import run_check
from harness import write_chain, write_expression
from manifest_writing import pipeline, sequence, splitter, stored_model, write_manifests


def check(folder, *flags, **env):
    done = run_check(*flags, cwd=folder, env=env)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout.splitlines()


def test_sound_graphs_pass_with_no_model_repository(tmp_path):
    stored = stored_model("inc", write_expression(tmp_path, "artifact", "x + 1"))
    write_manifests(tmp_path / "g.yaml", stored, sequence("a", "b"), pipeline("b", "inc"))
    assert check(tmp_path, "--graph=g.yaml") == (0, ["3 models, 0 errors, 0 warnings"])


def test_storage_is_read_unless_only_configs_are_checked(tmp_path):
    write_manifests(tmp_path / "g.yaml", stored_model("m", tmp_path / "absent"), pipeline("p", "m"))
    assert check(tmp_path, "--graph=g.yaml", "--configs-only")[0] == 0
    status, lines = check(tmp_path, "--graph=g.yaml")
    assert status == 1 and "absent" in lines[0] and lines[-1] == "2 models, 1 error, 0 warnings"


def test_every_problem_is_listed_with_its_file_and_line(tmp_path):
    write_expression(tmp_path / "models", "inc", "x + 1")
    write_chain(tmp_path / "models", "on-graph", ["sound"])
    write_manifests(
        tmp_path / "graphs" / "a.yaml",
        sequence("a", "inc", "incr"),
        sequence("b", "b"),
        splitter("c", inc=99),
        sequence("on-graph", "inc"),
        sequence("sound", "inc"),
        {"apiVersion": "v1", "kind": "Secret"},
    )
    (tmp_path / "graphs" / "b.yaml").write_text("a: 1\na: 2")
    flags = ("--model-repository=models", "--graph=graphs")
    status, lines = check(tmp_path, *flags, "--configs-only")
    assert (status, lines) == check(tmp_path, *flags)
    assert status == 1 and lines.pop() == "7 models, 5 errors, 1 warning"
    expected = [
        ("graphs/a.yaml:68: warning: ", "the kind 'Secret'"),
        ("graphs/a.yaml:13: error: ", "no model or graph named 'incr'; did you mean 'inc'?"),
        ("graphs/a.yaml:26: error: ", "in a loop: 'b' -> 'b'"),
        ("graphs/a.yaml:", "100"),
        ("graphs/b.yaml:2: error: ", "'a' is given twice"),
        ("graphs/a.yaml:45: error: ", "models/on-graph has this name too"),
    ]
    for line, (start, part) in zip(lines, expected, strict=True):
        assert line.startswith(start) and part in line


def test_a_repeated_model_must_have_the_same_files(tmp_path):
    for team in ("a", "b"):
        write_expression(tmp_path / team, "artifact", "x")
        write_manifests(tmp_path / team / "m.yaml", stored_model("m", "artifact"))
    assert check(tmp_path, "--graph=a", "--graph=a/../a/m.yaml", "--configs-only")[0] == 0
    status, lines = check(tmp_path, "--graph=a", "--graph=b", "--configs-only")
    assert status == 1 and "a Model with other files, at b/m.yaml:1," in lines[0]


def test_a_feed_that_never_comes_is_a_warning(tmp_path):
    write_expression(tmp_path / "models", "inc", "x + 1")
    fed = pipeline("fed", "inc")
    fed["spec"]["input"] = {"externalInputs": ["p.step.inc", "p.step.absent", "q"]}
    write_manifests(tmp_path / "g.yaml", pipeline("p", "inc"), fed)
    flags = ("--model-repository=models", "--graph=g.yaml")
    status, lines = check(tmp_path, *flags)
    assert (status, lines) == check(tmp_path, *flags, "--configs-only")
    assert status == 0 and lines[2] == "3 models, 0 errors, 2 warnings"
    assert lines[0].endswith("'p.step.absent' never comes: 'p' has no step 'absent'")
    assert lines[1].endswith("'q' is from 'q', which is no pipeline here")


def test_the_report_escapes_what_the_locale_cannot_print(tmp_path):
    write_manifests(tmp_path / "g.yaml", pipeline("p", "café"))
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    status, lines = check(tmp_path, "--graph=g.yaml", **ascii_locale)
    assert status == 1 and r"named 'caf\xe9'" in lines[0]
