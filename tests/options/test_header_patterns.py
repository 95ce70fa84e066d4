"""A header-forward pattern ignores case, until one of RE2's flags says otherwise."""

import pytest

from pyruntime.options.resolve import parse_options

NAMES = ["my_header", "MY_HEADER", "my_HEADER", "MY_header"]


def forwarded(pattern):
    options = parse_options(["--model-store=m", f"--http-header-forward-pattern={pattern}"])
    return [name for name in NAMES if options.http_forward_pattern.search(name)]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("MY_HEADER.*", NAMES),
        ("(?i)MY_HEADER", NAMES),
        ("(?-i)MY_HEADER.*", ["MY_HEADER"]),
        ("my_(?-i)header", ["my_header", "MY_header"]),
        ("(?-i)my_(?i)header", ["my_header", "my_HEADER"]),
        ("other(?-i)s|MY_header", ["MY_header"]),
        ("((?-i)my|other)_header", ["my_header", "my_HEADER"]),
        (r"(?-i)[]|)(m]y\)?_[^]|]E", ["my_HEADER"]),
        ("(?-i:MY)_header", ["MY_HEADER", "MY_header"]),
    ],
)
def test_a_flag_holds_to_the_end_of_its_group(pattern, names):
    assert forwarded(pattern) == names


@pytest.mark.parametrize("pattern", ["(?-i)(a", "(?-i)a)", "a)(b", "(?-i)[a", "(?-)a"])
def test_a_broken_pattern_is_refused(pattern, capsys):
    with pytest.raises(SystemExit):
        forwarded(pattern)
    assert f"found {pattern!r}; expected a regular expression" in capsys.readouterr().err
