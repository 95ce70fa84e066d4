"""The flags, and the file of librdkafka properties."""

import pytest
from brokers import MockCluster
from harness import launch, refusal, serve, wait_until

from pyruntime.config.errors import ConfigError
from pyruntime.integrations.kafka.clients import read_properties
from pyruntime.options.resolve import parse_options

SECRET = "hunter2#=a b\\"
CLEAN = f"security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.password={SECRET}\n"


@pytest.fixture(scope="module")
def servers():
    with MockCluster() as mock:
        yield f"--kafka-bootstrap-servers={mock.address}"


@pytest.fixture
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "client.properties"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip("\n"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# for production\n\n! also a comment\n" + CLEAN.replace("\n", " \t\n\n  "),
        CLEAN.replace("=", " = ", 3),
    ],
)
def test_a_file_as_users_save_it_reads_as_a_clean_one(file, text):
    file.write_bytes(text.encode())
    assert {one.name: one.value for one in read_properties(str(file))} == {
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "PLAIN",
        "sasl.password": SECRET,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"acks=all\nsasl.password hunter2\n", ":2: expected a librdkafka property"),
        (b"ssl.key.pem=-----BEGIN\nMIIhunter2==\n", ":2: expected a librdkafka property"),
        ("sasl.password=hunter2".encode("utf-16"), "save it as UTF-8"),
        (b"#" * (2 << 20), "over 1 MiB"),
    ],
    ids=["no equals sign", "several lines", "utf-16", "huge"],
)
def test_a_bad_file_is_refused_without_being_quoted(file, content, message):
    file.write_bytes(content)
    with pytest.raises(ConfigError, match=message) as caught:
        read_properties(str(file))
    assert "hunter2" not in str(caught.value).replace(str(file), "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sasl.pasword=hunter2", ':2: No such configuration property: "sasl.pasword"'),
        ("acks=0", ":2: with acks=0 results can be lost"),
        ("group.id=mine", ":2: remove group.id"),
        ("max.poll.interval.ms=1000", "session.timeout.ms"),
    ],
)
def test_a_wrong_property_stops_the_start(tmp_path, file, servers, line, message):
    file.write_text(f"client.id=test\n{line}\n")
    log = refusal(tmp_path, servers, f"--kafka-properties={file}")
    assert message in log
    assert "hunter2" not in log
    assert "Traceback" not in log


def test_sasl_is_tried_and_no_secret_is_logged(tmp_path, file, servers):
    file.write_text(
        f"{CLEAN}sasl.username=me\ndebug=all\nenable.auto.commit=false\nssl.key.password='hunter2'\n"
    )
    with serve(tmp_path, servers, f"--kafka-properties={file}", "--log-verbose=1") as server:
        wait_until(lambda: "SASL Handshake not supported" in server.log())  # by the mock
        assert "enable.auto.commit has no effect" in server.log()
        assert "the quotes are part of the value of ssl.key.password" in server.log()
        assert "hunter2" not in server.log()


def test_a_missing_extra_is_named(tmp_path, file, servers):
    (file.parent / "confluent_kafka.py").write_text("raise ImportError")
    with launch(tmp_path, servers, env={"PYTHONPATH": str(file.parent)}) as server:
        assert server.process.wait(60) == 1
        assert "pip install '.[kafka]'" in server.log()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--kafka-steps=true", "--kafka-steps needs --kafka-bootstrap-servers"),
        ("--kafka-namespace=a/b", "found 'a/b'"),
    ],
)
def test_wrong_flags_are_refused(capsys, flag, message):
    with pytest.raises(SystemExit):
        parse_options(["--model-repository=models", flag])
    assert message in capsys.readouterr().err
