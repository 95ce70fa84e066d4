"""A step's condition, which is a GJSON path."""

import pytest

from pyruntime.integrations.kserve.conditions import Condition

BODY = b'{"kind":"a.b","off":false,"@type":1,"rows":[{"id":2,"text":"a red (car"}],"n":[1,7]}'


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("off", True),
        ("missing", False),
        ("[@this].#(kind==a.b)", True),
        ('[@this].#(kind!="a.b")', False),
        ("[@this].#(off==~false)", True),
        ('rows.#(id=="2")', True),
        ("rows.#(id > 2)", False),
        ("rows.#(id>2)#", True),
        ("rows.#(text%*red*)", True),
        ('rows.#(text%"*(car")', True),
        ('rows.#(text!%"*red*")', False),
        ("n.#(>5)", True),
        ("n.#(!=1)", True),
        ("[@this].#(n.#(==7))", True),
        ("n.#(>0)#|#(<1)", False),
        (r"\@type", True),
    ],
)
def test_a_condition_holds_if_its_path_finds_anything(text, holds):
    assert Condition(text).holds(BODY) is holds


@pytest.mark.parametrize(
    "text",
    [
        *("a.#(b==1", "a.#(b==1))", 'a.#(b=="1)', "[a}", "a\\", "a.", "a..b", "$.a", "kind==a"),
        *("n > 5", "a.@keys", "a.#[b==1]", "a.#(b==~null)", "[!true]", "a" * 1001),
    ],
)
def test_a_condition_that_could_never_hold_is_malformed(text):
    with pytest.raises(ValueError, match=r"\w"):
        Condition(text)
