"""Metrics that Python models define."""

import pytest
from harness import serve, wait_until
from python_scripts import run_in, write_scripted
from tritonclient.utils import InferenceServerException
from wire import fetch


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    initialize = """
        def initialize(self, args):
            self.loads = MetricFamily("loads", "Instances that loaded", MetricFamily.COUNTER)
            self.loads.Metric().increment(1)
    """
    write_scripted(repository, "scripted", methods=initialize)
    write_scripted(repository, "other", methods=initialize)
    write_scripted(repository, "pair", "instance_group { count: 2 }", initialize)
    with serve(repository) as server:
        yield server


def scrape(server):
    return fetch(server.metrics, "/metrics").body.decode()


def define(server, name, kind, model="scripted", arguments=""):
    code = f"""
        self.family = MetricFamily({name!r}, "", MetricFamily.{kind})
        self.metric = self.family.Metric({arguments})
    """
    run_in(server, code, model)


def test_instances_share_a_series_that_keeps_its_name_and_outlives_a_crash(server):
    assert "# HELP loads Instances that loaded\n# TYPE loads counter\nloads 4\n" in scrape(server)
    with pytest.raises(InferenceServerException):
        run_in(server, "self.loads.Metric().increment(10); os._exit(1)", "other")
    assert run_in(server, "result = self.loads.Metric().value()", "other") == 15


def test_no_increment_is_lost_between_threads(server):
    define(server, "busy", "COUNTER")
    code = """
        with ThreadPoolExecutor(4) as pool:
            pool.map(lambda _: [self.metric.increment(1) for _ in range(20_000)], range(4))
    """
    run_in(server, code)
    assert server.metric("busy") == 80_000


def test_setting_a_gauge_replaces_what_every_instance_added(server):
    for model in ("scripted", "other"):
        define(server, "level", "GAUGE", model)
    for model, change, value in [
        ("scripted", "increment(5)", 5),
        ("other", "increment(-7)", -2),
        ("other", "set(10)", 10),
        ("scripted", "increment(1.5)", 11.5),
    ]:
        assert run_in(server, f"self.metric.{change}; result = self.metric.value()", model) == value
    run_in(server, "del self.family")
    assert run_in(server, "result = self.metric.value()", "other") == 11.5


def test_histogram_counts_up_to_and_including_each_bound(server):
    define(server, "sizes", "HISTOGRAM", arguments="{'a': 'b'}, [0.5, 2]")
    run_in(server, "for size in 0.5, 1, np.float32(2), 9: self.metric.observe(size)")
    assert [line for line in scrape(server).splitlines() if line.startswith("sizes")] == [
        'sizes_count{a="b"} 4',
        'sizes_sum{a="b"} 12.5',
        'sizes_bucket{a="b",le="0.5"} 1',
        'sizes_bucket{a="b",le="2"} 3',
        'sizes_bucket{a="b",le="+Inf"} 4',
    ]


def test_series_goes_with_its_family_and_starts_again_from_zero(server):
    define(server, "brief", "COUNTER")
    with pytest.raises(InferenceServerException, match="'MetricFamily' has been deleted"):
        run_in(server, "self.metric.increment(3); del self.family; self.metric.increment(1)")
    wait_until(lambda: "brief" not in scrape(server))
    define(server, "brief", "GAUGE")
    assert server.metric("brief") == 0


def test_any_text_can_be_a_label(server):
    text = 'a "b"\\\n} 1 é'
    define(server, "odd:name", "GAUGE", arguments=repr({"text": text}))
    assert server.metric("odd:name", text=text) == 0


def test_forked_child_counts_in_its_parents_series_and_cannot_drop_it(server):
    define(server, "parents", "COUNTER")
    code = """
        if not (child := os.fork()):
            self.metric.increment(5)
            del self.family
            os._exit(0)
        result = [os.waitpid(child, 0)[1], self.metric.value()]
    """
    assert run_in(server, code) == [0, 5]


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("MetricFamily('a b', '', MetricFamily.GAUGE)", "a name is letters"),
        ("MetricFamily('nv_inference_count', '', MetricFamily.COUNTER)", "are the server's"),
        ("MetricFamily('loads', '', MetricFamily.GAUGE)", "clashes with the counter 'loads'"),
        ("MetricFamily('h_sum', '', MetricFamily.GAUGE)", "clashes with the histogram 'h'"),
        ("self.loads.Metric({'a-b': 'c'})", "cannot name a label"),
        ("self.loads.Metric({'a': 1})", "must be text"),
        (r"self.loads.Metric({'a': '\ud800'})", "must be text"),
        ("self.loads.Metric(buckets=[1])", "no other kind takes them"),
        ("self.loads.Metric().increment(-1)", "use a gauge"),
        ("self.loads.Metric().set(1)", "a counter has no set"),
        ("self.loads.Metric().observe(1)", "a counter has no observe"),
        ("self.h.Metric()", "needs buckets"),
        ("self.h.Metric(buckets=[2, 1])", "buckets must increase"),
        ("self.h.Metric({'le': '1'}, [1])", "'le' is for"),
        ("self.h.Metric(buckets=[1]).value()", "a histogram has no value"),
    ],
)
def test_mistake_is_the_models_error_and_spares_the_scrape(server, code, error):
    with pytest.raises(InferenceServerException, match=f"TritonModelException: .*{error}"):
        run_in(server, f"self.h = MetricFamily('h', '', MetricFamily.HISTOGRAM); {code}")
    assert server.metric("loads") >= 4
