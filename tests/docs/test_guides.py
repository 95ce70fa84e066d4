"""The tutorial and the how-to guides work as they are printed. `readmes` has the conventions."""

import sys

import pytest
from brokers import MockCluster
from confluent_kafka import Producer
from harness import ROOT
from readmes import following, steps_of

DOCS = ROOT / "docs"
# These guides show part of an example's README, which that example's own tests follow.
EXAMPLES = {"backends": "custom-backend", "tensorrt": "gpu-pipeline"}
FOLLOWED_ELSEWHERE = {*EXAMPLES, "kafka", "gpu"}  # the last in tests/gpu
PAGES = [
    page
    for page in [DOCS / "tutorial.md", *sorted(DOCS.glob("how-to/*.md"))]
    if page.stem not in FOLLOWED_ELSEWHERE
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_example_works_as_printed(tmp_path, page):
    if page.stem == "mlserver" and sys.version_info >= (3, 13):
        pytest.skip("mlserver needs Python 3.12 or earlier")
    assert "```console" in page.read_text("utf-8"), "a guide shows an example and its output"
    with following(page, tmp_path) as reader:
        assert any(reader.printed.values())


@pytest.mark.parametrize("guide", EXAMPLES)
def test_the_example_is_the_end_of_a_readme(guide):
    shown = list(steps_of(DOCS / f"how-to/{guide}.md"))
    followed = list(steps_of(ROOT / "examples" / EXAMPLES[guide] / "README.md"))
    assert shown == followed[-len(shown) :]


def test_the_kafka_example_works_on_a_mock_cluster(tmp_path):
    with MockCluster() as cluster:
        # The mock creates a topic when it is first looked up, and the client needs this one.
        producer = Producer({"bootstrap.servers": cluster.address})
        producer.list_topics("seldon.default.pipeline.is-prime.outputs", timeout=60)
        del producer
        page = tmp_path / "kafka.md"
        text = (DOCS / "how-to/kafka.md").read_text("utf-8")
        page.write_text(text.replace("localhost:9092", cluster.address), "utf-8")
        with following(page, tmp_path) as reader:
            assert any(reader.printed.values())
