"""The live view, in a real browser."""

import itertools

import pytest
from browser import chromium
from drawn_graphs import HOSTILE
from gates import Gate
from harness import free_ports, serve, wait_until, write_chain, write_expression
from inference_graphs import ask, v2_body

_BOXES = """[...document.querySelectorAll('.node, .label')].map(one => {
    const box = one.getBoundingClientRect();
    return [box.left, box.top, box.right, box.bottom];
})"""
# How many points along the edges lie inside a node.
_CROSSED = """(() => {
    const nodes = [...document.querySelectorAll('.node')].map(one => one.getBoundingClientRect());
    const points = [...document.querySelectorAll('.edge')].flatMap(edge =>
        Array.from({length: 30}, (_, i) => edge.getPointAtLength(edge.getTotalLength() * i / 29)
            .matrixTransform(edge.getScreenCTM())));
    return points.filter(({x, y}) => nodes.some(
        n => n.left + 2 < x && x < n.right - 2 && n.top + 2 < y && y < n.bottom - 2)).length;
})()"""


@pytest.fixture(scope="module")
def tab():
    with chromium() as opened:
        yield opened


@pytest.fixture
def browser(tab):
    tab.events.clear()
    tab.resize(1400, 900)
    yield tab
    assert tab.faults() == []


def visit(browser, server, model):
    browser.open(f"http://{server.http}/ui#model={model}")
    browser.wait_for_text("h1", model)


def test_page_opens_on_a_graph_and_asks_no_other_server_for_anything(browser, site):
    browser.open(f"http://{site.server.http}/ui")
    browser.wait_for_text(".label", "X FP32 [-1]")
    assert {"chain", "routed", "joined", "quick", "broken"} <= {*browser.texts("nav .name")}
    assert "in use" in browser.texts(".pool")[0]
    urls = browser.requested()
    assert urls and all(url.startswith(f"http://{site.server.http}/ui") for url in urls)


@pytest.mark.parametrize("name", ["lattice", "routed", "joined", "cyclic", "fed"])
def test_nothing_in_a_graph_lies_over_anything_else(browser, site, name):
    visit(browser, site.server, name)
    diagram = ask(site.server, f"/v2/models/{name}/graph").body
    assert len(browser.texts(".node")) == len(diagram["nodes"])
    assert browser.evaluate("document.querySelectorAll('.edge').length") == len(diagram["edges"])
    for a, b in itertools.combinations(browser.evaluate(_BOXES), 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    assert browser.evaluate(_CROSSED) == 0


def test_traffic_appears_with_its_bottleneck_and_its_waterfall(browser, site):
    visit(browser, site.server, "line")
    with site.gate as gate:
        for start in (gate.start, gate.enqueue, gate.enqueue):
            start(site.server, [1], "line")
        browser.wait_for_text(".card.bottleneck b", "gated")
    browser.wait_for_text(".waterfall .name", "gated")
    for figure in ("rate", "p50", "p99", "batch", "queue", "compute", "errors", "restarts"):
        assert all(figure in card for card in browser.texts(".card"))


def test_fused_steps_have_no_bottleneck_panel(browser, tmp_path):
    write_expression(tmp_path, "step", "x + 1")
    for name in ("apart", "fused"):
        write_chain(tmp_path, name, ["step", "step"])
    with serve(tmp_path, "--fuse-steps=fused") as server:
        for name in ("apart", "fused"):
            visit(browser, server, name)
            panels = browser.texts("#details h2")
            assert "Tensors" in panels
            assert ("Bottleneck" in panels) == (name == "apart")


def test_names_and_errors_stay_text(browser, site):
    visit(browser, site.server, "picky")
    assert ask(site.server, "/v2/models/picky/infer", v2_body([-1])).status != 200
    for model, selector in (
        ("picky", ".waterfall .error"),
        ("picky", "#details .panel > .error"),
        ("routed", ".card b"),
        ("broken", ".problem"),
        ("needy", ".card.down .reason"),
        (HOSTILE, ".problem"),
    ):
        browser.evaluate(f"location.hash = new URLSearchParams({{model: {model!r}}}); 0")
        browser.wait_for_text(selector, HOSTILE)
        assert browser.evaluate("document.querySelectorAll('#columns img').length") == 0


def test_keyboard_filters_the_list_and_opens_a_nested_graph(browser, site):
    visit(browser, site.server, "outer")
    browser.press("/")
    browser.type("OUT")
    assert browser.texts("nav .name") == ["outer", "routed"]

    def tab_to_chain():
        browser.press("Tab")
        return browser.texts(".card:focus b") == ["chain"]

    wait_until(tab_to_chain)
    browser.press("Enter")
    browser.wait_for_text("h1", "chain")


def test_enter_in_the_filter_opens_the_first_match_and_a_link_skips_the_list(browser, site):
    visit(browser, site.server, "outer")
    browser.press("Tab")
    assert browser.texts(":focus") == ["Skip to the content"]
    browser.press("Enter")
    assert browser.evaluate("[document.activeElement.tagName, location.hash]") == [
        "MAIN",
        "#model=outer",
    ]
    browser.press("/")
    browser.type("pic")
    browser.press("Enter")
    browser.wait_for_text("h1", "picky")


def test_back_returns_to_where_the_page_was_scrolled(browser, site):
    visit(browser, site.server, "lattice")
    browser.evaluate("scrollTo(0, 1000); document.querySelector('a.card').click()")
    browser.wait_for_text("h1", "quick")
    assert browser.evaluate("scrollY") == 0
    browser.evaluate("history.back()")
    browser.wait_for_text("h1", "lattice")
    assert browser.evaluate("scrollY") == 1000


def test_model_with_a_worker_missing_is_not_green(browser, tmp_path):
    gate = Gate(tmp_path, "twins").write("instance_group { count: 2 }")
    with serve(tmp_path) as server:
        visit(browser, server, "twins")
        assert browser.texts("#summary .badge.good") == ["ready"]
        (gate.folder / "broken").touch()
        assert ask(server, "/v2/models/twins/infer", v2_body([-1])).status == 500
        browser.wait_for_text("#details .warn dd", "1 of 2")
        assert browser.texts("#summary .badge.warn") == ["degraded"]
        assert browser.texts("nav .dot.good") == []


def test_narrow_window_needs_no_scrolling_sideways_and_follows_the_colour_scheme(browser, site):
    browser.resize(360, 700)
    visit(browser, site.server, "lattice")
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360
    backgrounds = set()
    for scheme in ("dark", "light"):
        browser.prefer(scheme)
        backgrounds.add(browser.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_restricted_server_asks_for_each_key_and_is_found_again_after_a_restart(browser, tmp_path):
    write_expression(tmp_path, "private", "x")
    flags = ["--http-restricted-api=metadata:reader=one", "--http-restricted-api=trace:admin=two"]
    ports = {"http": free_ports(1)[0]}
    with serve(tmp_path, *flags, ports=ports) as server:
        assert ask(server, "/ui/state", headers={"admin": "two"}).status == 403
        browser.open(f"http://{server.http}/ui/")
        tries = [("reader", key) for key in ("a\0b", "日本", "wrong", "one")]
        for header, key in (*tries, ("admin", "two")):
            browser.wait_for_text("#key-name", header)
            assert "private" not in browser.evaluate("document.body.textContent")
            browser.type(key)
            browser.press("Enter")
        browser.wait_for_text("tbody th", "private")
    browser.wait_for_text("#lost", "does not answer")
    with serve(tmp_path, *flags, ports=ports):
        browser.wait_for_text("#link", "Live")
        assert browser.texts("#lost") == []
