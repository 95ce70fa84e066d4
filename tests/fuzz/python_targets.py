"""Fuzz targets for the parsers that are Python. Each raises only for a fault of ours."""

import contextlib
import gzip
import importlib
import re
import zlib
from collections import deque
from pathlib import Path

import msgspec
from manifest_reading import KINDS, read_graph, read_manifests, read_model

from pyruntime._core import Engine, Error
from pyruntime.common.compression import CODINGS, inflated
from pyruntime.config.errors import ConfigError, refuse
from pyruntime.config.read import identify, to_dict
from pyruntime.config.schema import ModelConfig
from pyruntime.config.text_parser import ConfigFile, parse
from pyruntime.config.validation import finish_config
from pyruntime.frontends.http.compression import preferred_coding
from pyruntime.frontends.http.messages import HttpSettings
from pyruntime.frontends.http.reader import RequestReader
from pyruntime.graphs.definition import Scope
from pyruntime.graphs.ensemble import compiler
from pyruntime.graphs.remote.address import parse_url
from pyruntime.integrations.kserve.conditions import Condition

ROOT = Path(__file__).resolve().parents[2]


class Http:
    """Requests, however they are cut into reads; and a graph's URLs and conditions."""

    LIMIT = 200
    SETTINGS = HttpSettings(Engine(1 << 20, False, print), LIMIT)
    FORWARDING = HttpSettings(SETTINGS.engine, LIMIT, re.compile("^x-"))  # it has no fast path
    WORDS = (
        *(b"\r\n", b"Content-Length: 3\r\n", b"Transfer-Encoding: chunked\r\n", b"0\r\n\r\n"),
        *(b"Connection: upgrade\r\n", b"Upgrade: h2c\r\n", b"Connection: close\r\n", b"CONNECT"),
        *(b"Expect: 100-continue\r\n", b"HTTP/1.0", b"%ff", b";q=", b"#(", b"@this", b"xn--"),
    )

    def seeds(self):
        head = b"\1POST /v2/models/m%20n/infer HTTP/1.1\r\nX-a: 1\r\nX-a: 2\r\n"
        for coding, body in ((b"gzip", gzip.compress(b"{}")), (b"deflate", zlib.compress(b"{}"))):
            fields = b"Accept-Encoding: %b;q=0.5\r\nContent-Encoding: %b\r\n" % (coding, coding)
            yield head + fields + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
        yield head + b"Transfer-Encoding: chunked\r\n\r\n2;a=b\r\n{}\r\n0\r\nT: 1\r\n\r\n"
        yield head + b"Connection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\n{}"
        yield b"\1POST /v2?a HTTP/1.1\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\n{}"
        yield b"\7GET http://a/v2?b HTTP/1.1\r\n\r\nGET / HTTP/1.0\r\n\r\n"
        yield b"\0https://user:word@[::1]:8000/a b?c"
        yield b'\0[@this].#(instances.0.name=="a\\"")|@flatten'

    def run(self, data):
        if not data or data[0] == 0:
            return self._read_graph_text(data[1:].decode(errors="replace"))
        requests = self._read(data[1:], len(data), self.SETTINGS)
        # Where a refusal comes may depend on the cuts, but what is served may not.
        served = [one for one in requests if not one.refusal]
        in_pieces = [
            one for one in self._read(data[1:], data[0], self.FORWARDING) if not one.refusal
        ]
        assert served == [msgspec.structs.replace(one, forwarded=()) for one in in_pieces]
        assert all(one.keeps_alive for one in requests[:-1])
        assert all(400 <= one.refusal.status < 500 for one in requests if one.refusal)
        for request in served:
            assert len(request.body) <= self.LIMIT
            assert not any(re.search(b"[\r\n\0]", b"".join(one)) for one in request.all_headers())
            assert preferred_coding(request.headers.get(b"accept-encoding", b"")) in {
                None,
                *CODINGS,
            }
            with contextlib.suppress(Error):
                assert len(inflated(request.body, self.LIMIT) or b"") <= self.LIMIT
        return bool(served)

    def _read(self, stream, step, settings):
        requests = deque()
        reader = RequestReader(requests, settings)
        for start in range(0, len(stream), step):
            reader.feed(stream[start : start + step])
        reader.close()
        return list(requests)

    @staticmethod
    def _read_graph_text(text):
        try:
            address = parse_url(text)
        except ValueError:
            try:
                condition = Condition(text)
            except ValueError:
                return False
            condition.holds(b'{"instances": [{"name": "a"}, 1.5, null]}')
        else:
            assert re.fullmatch("[!-~]+", address.authority + address.target)
        return True


class Documents:
    """config.pbtxt and manifests, from their text to a compiled graph. None is loaded."""

    FOLDER = ROOT / "examples" / "quickstart" / "models" / "labels"  # only listed
    STEP, _ = parse(
        'name: "step" backend: "python" input { name: "X" data_type: TYPE_FP32 dims: -1 }'
        'output { name: "Y" data_type: TYPE_FP32 dims: -1 }'
    )
    WORDS = (
        *(field.name.encode() for field in ModelConfig.DESCRIPTOR.fields),
        *(b"-1", b"9223372036854775807", b"1e999", b"\xef\xbb\xbf", b"\r\n", b"\\377", b"null"),
        *(
            b"&a ",
            b"*a",
            b"<<: ",
            b"!!int ",
            b"\n---\n",
            b"\\ud83d",
            b"triggers",
            b"inputsJoinType",
        ),
        *(
            b"joinWindowMs",
            b"externalInputs",
            b"batch",
            b".inputs",
            b"Splitter",
            b"Switch",
            b"data",
        ),
        *(b"Ensemble", b"weight", b"condition", b"nodeName", b"serviceUrl", b"dependency"),
    )

    def seeds(self):
        for kind, suffix, fence in ((b"\0", "pbtxt", b"protobuf"), (b"\1", "yaml", b"yaml")):
            texts = [path.read_bytes() for path in sorted(ROOT.glob(f"examples/**/*.{suffix}"))]
            for page in sorted(ROOT.glob("docs/**/*.md")):
                texts += re.findall(rb"(?s)```%b\n(.*?)```" % fence, page.read_bytes())
            for text in texts:
                if suffix == "pbtxt" and not re.search(rb"backend:|platform:", text):
                    text += b'\nbackend: "python"'
                yield kind + re.sub(rb"(?m)^name:.*", b"", text)

    def run(self, data):
        try:
            (self._read_manifests if data and data[0] % 2 else self._read_config)(data[1:])
        except ConfigError as error:
            assert str(error)
            return False
        return True

    def _read_config(self, data):
        text = data.decode("utf-8-sig", errors="surrogateescape")
        origin = ConfigFile("config.pbtxt", text)
        try:
            config, mistakes = parse(text)
            refuse(self.FOLDER, mistakes)
            refuse(self.FOLDER, identify(config, self.FOLDER))
            origin.locate(finish_config(config, self.FOLDER))
            to_dict(config)
            if steps := compiler.step_models(config):
                compiler.compile_ensemble(config, self.FOLDER, self._models(steps))
        except ConfigError as error:
            raise ConfigError(origin.explain(error)) from None

    def _read_manifests(self, data):
        definitions = {}
        for document in read_manifests(data, "a.yaml").documents:
            if KINDS[document.kind].read_graph:
                definitions[document.name] = read_graph(document)
            else:
                read_model(document)
        for one in definitions.values():
            list(one.warnings(definitions))
            fed = [other for other in definitions.values() if one.name in other.sources]
            one.compile(Scope(self._models(one.steps), definitions, fed))

    def _models(self, names):
        return {name: {1: self.STEP} for name in names}


# The plugins import these lazily, and the fuzzer instruments only what has been imported.
for _module in (
    "kserve.definition",
    "kserve.inference_service",
    "seldon.definition",
    "seldon.model_manifest",
):
    importlib.import_module(f"pyruntime.integrations.{_module}")

TARGETS = {"http": Http(), "documents": Documents()}
