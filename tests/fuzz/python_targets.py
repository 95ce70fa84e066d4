"""Fuzz targets for the parsers that are Python. Each raises only for a fault of ours."""

import gzip
import importlib
import re
import zlib
from pathlib import Path

from manifest_reading import KINDS, read_graph, read_manifests, read_model

from pyruntime._core import Error
from pyruntime.common.compression import inflated
from pyruntime.config.errors import ConfigError, refuse
from pyruntime.config.read import identify, to_dict
from pyruntime.config.schema import ModelConfig
from pyruntime.config.text_parser import ConfigFile, parse
from pyruntime.config.validation import finish_config
from pyruntime.graphs.definition import Scope
from pyruntime.graphs.ensemble import compiler
from pyruntime.graphs.remote.address import parse_url
from pyruntime.integrations.kserve.conditions import Condition

ROOT = Path(__file__).resolve().parents[2]


class Strings:
    """Compressed bodies, and a graph's URLs and conditions."""

    LIMIT = 200
    WORDS = (b"\x1f\x8b\x08", b"%ff", b"#(", b"@this", b"xn--")

    def seeds(self):
        yield b"\1" + gzip.compress(b"{}") * 2
        yield b"\1" + zlib.compress(b"{}" * self.LIMIT)
        yield b"\0https://user:word@[::1]:8000/a b?c"
        yield b'\0[@this].#(instances.0.name=="a\\"")|@flatten'

    def run(self, data):
        if not data or data[0] == 0:
            return self._read_graph_text(data[1:].decode(errors="replace"))
        try:
            assert len(inflated(data[1:], self.LIMIT) or b"") <= self.LIMIT
        except Error:
            return False
        return True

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

TARGETS = {"strings": Strings(), "documents": Documents()}
