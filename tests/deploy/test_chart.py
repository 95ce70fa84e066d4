"""The Helm chart: Kubernetes accepts what it renders, and the server runs as its pod would."""

import json
import os
import re
import subprocess

import brokers
import numpy as np
import pytest
import tritonclient.grpc
import yaml
from certificates import self_signed
from containers import DEPLOY, launch_container, passes
from harness import ROOT, infer_inputs, serving, wait_until
from kubernetes_api import api_server
from programs import program
from tritonclient.utils import InferenceServerException

from pyruntime.options.resolve import parse_options

CHART = DEPLOY / "chart"
EXAMPLE = ROOT / "examples/early-exit"
NUMBER = {"NUMBER": np.array([7919], np.int32)}

PLAIN = {
    "models": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
    "graphs": {"files": {"is-prime": (EXAMPLE / "pipeline.yaml").read_text()}},
}
EVERYTHING = {
    "image": {"pullSecrets": ["registry"]},
    "models": PLAIN["models"] | {"repositories": ["/opt/models"], "controlMode": "poll"},
    "graphs": PLAIN["graphs"] | {"configMap": "more"},
    "autoscaling": {"enabled": True, "queueTimeMicroseconds": 2_000_000},
    "gpu": {"count": 2},
    "kafka": {"bootstrapServers": "127.0.0.1:9092", "steps": True, "propertiesSecret": "kafka"},
    "tls": {"secret": "certificate"},
    "service": {"headless": True, "sessionAffinity": "ClientIP", "annotations": {"a": "b"}},
    "resources": {"limits": {"memory": "8Gi"}},
    "extraArgs": ["--http-restricted-api=trace:admin-key=$(KEY)"],
    "env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "admin"}}}],
    "envFrom": [{"secretRef": {"name": "s3"}}],
    "extraVolumes": [{"name": "cache", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "cache", "mountPath": "/cache"}],
    "serviceAccountName": "models",
    "podAnnotations": {"a": "b"},
    "podLabels": {"team": "ads"},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
}


def helm(*arguments, values, kubeconfig=os.devnull):
    """It sees no cluster but the one that it is given."""
    variables = {name: text for name, text in os.environ.items() if not name.startswith("HELM_")}
    return subprocess.run(
        [program("helm"), *arguments, CHART, "--values=-", f"--kubeconfig={kubeconfig}"],
        input=json.dumps(values),
        env=variables,
        capture_output=True,
        text=True,
    )


def render(values):
    """The objects, by kind."""
    done = helm("template", "demo", values=values)
    assert done.returncode == 0, done.stderr
    return {one["kind"]: one for one in yaml.safe_load_all(done.stdout)}


def pod_of(objects):
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


def launch_pod(objects, folder, secrets=None):
    """Fills each volume as the kubelet would. `secrets` has each Secret's keys."""
    pod, container = pod_of(objects)
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounts = {}
    for mount in container["volumeMounts"]:
        volume, files = volumes[mount["name"]], {}
        if "configMap" in volume:
            assert volume["configMap"]["name"] == objects["ConfigMap"]["metadata"]["name"]
            files = objects["ConfigMap"]["data"]
        elif "secret" in volume:
            files = secrets[volume["secret"]["secretName"]]
        place = folder / mount["name"]
        place.mkdir()
        for name, text in files.items():
            (place / name).write_text(text)
        if "emptyDir" not in volume:
            is_claim = "persistentVolumeClaim" in volume
            mounts[mount["mountPath"]] = EXAMPLE / "models" if is_claim else place
    return launch_container(container["command"] + container["args"], mounts)


def await_probes(server, objects):
    _, container = pod_of(objects)
    wait_until(lambda: passes(server, container["startupProbe"]), seconds=100)
    assert passes(server, container["livenessProbe"])
    assert passes(server, container["readinessProbe"])


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_helm_lint_has_no_complaint(values):
    done = helm("lint", "--strict", values=values)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("values", "complaint"),
    [({}, "there is nothing to serve"), (PLAIN | {"gpu": {"cuont": 1}}, "cuont")],
)
def test_wrong_values_are_refused(values, complaint):
    done = helm("template", "demo", values=values)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_kubernetes_installs_it_and_admits_its_pods_as_restricted(tmp_path):
    with api_server(tmp_path) as api:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        api.call("/api/v1/namespaces", {"metadata": {"name": "ml", "labels": labels}})
        for name, values in (("plain", PLAIN), ("everything", EVERYTHING)):
            done = helm("install", name, "--namespace=ml", values=values, kubeconfig=api.kubeconfig)
            assert done.returncode == 0, done.stderr
            path = f"/apis/apps/v1/namespaces/ml/deployments/{name}-pyruntime"
            pod = json.loads(api.call(path))["spec"]["template"]
            pod["metadata"]["name"] = name
            api.call("/api/v1/namespaces/ml/pods", pod)


def test_the_server_listens_where_the_pod_says_and_drains_within_its_grace_period():
    objects = render(EVERYTHING | {"drain": {"delaySeconds": 7, "timeoutSeconds": 100}})
    pod, container = pod_of(objects)
    options = parse_options(container["args"])
    ports = {port["name"]: ("0.0.0.0", port["containerPort"]) for port in container["ports"]}
    assert ports == {
        one.endpoint: (one.host, one.port) for one in (options.http, options.grpc, options.metrics)
    }
    assert (options.exit_delay_s, options.exit_timeout_s) == (7, 100)
    assert pod["terminationGracePeriodSeconds"] > 107
    assert container["resources"]["limits"] == {"memory": "8Gi", "nvidia.com/gpu": 2}
    assert "replicas" not in objects["Deployment"]["spec"]  # an upgrade would undo the autoscaler


@pytest.mark.parametrize(("mode", "is_replaced"), [("none", True), ("poll", False)])
def test_a_changed_graph_replaces_the_pods_unless_they_poll(mode, is_replaced):
    before, after = (
        render({"models": {"controlMode": mode}, "graphs": {"files": {"one": text}}})["Deployment"]
        for text in "ab"
    )
    assert (before != after) == is_replaced


def test_its_pod_serves_the_graph_and_the_metrics_that_scale_it(tmp_path):
    objects = render(PLAIN | {"drain": {"delaySeconds": 1}, "autoscaling": {"enabled": True}})
    (rule,) = yaml.safe_load((DEPLOY / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    (metric,) = objects["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == rule["name"]["as"]
    with serving(launch_pod(objects, tmp_path)) as server:
        await_probes(server, objects)
        assert server.infer("is-prime", NUMBER)["PRIME"] == [True]
        waited, answered = re.findall(r"rate\((\w+)", rule["metricsQuery"])
        assert server.metric(waited, model="divide") >= 0
        assert server.metric(answered, model="divide") == 1


def test_its_pod_takes_tls_keys_and_kafka_from_secrets(tmp_path):
    certificate, key = self_signed(tmp_path)
    with brokers.cluster(tmp_path) as topics:
        flags = dict(one.split("=") for one in topics.flags(*brokers.topics_of(["is-prime"])))
        kafka = {
            "bootstrapServers": flags["--kafka-bootstrap-servers"],
            "topicPrefix": flags["--kafka-topic-prefix"],
            "namespace": flags["--kafka-namespace"],
            "propertiesSecret": "kafka",
        }
        secured = {"tls": {"secret": "certificate"}, "keys": {"secret": "keys"}}
        objects = render(PLAIN | secured | {"kafka": kafka})
        secrets = {
            "keys": {"restricted-apis": "statistics:key=s3cret\n"},
            "certificate": {"tls.crt": certificate.read_text(), "tls.key": key.read_text()},
            "kafka": {"kafka.properties": "fetch.wait.max.ms=20"},
        }
        with launch_pod(objects, tmp_path, secrets) as server:
            await_probes(server, objects)
            address = server.grpc.replace("127.0.0.1", "localhost")
            with tritonclient.grpc.InferenceServerClient(
                address, ssl=True, root_certificates=certificate
            ) as client:
                result = client.infer("is-prime", infer_inputs(tritonclient.grpc, NUMBER))
                with pytest.raises(InferenceServerException, match="restricted"):
                    client.get_inference_statistics()
                client.get_inference_statistics(headers={"triton-grpc-protocol-key": "s3cret"})
            assert result.as_numpy("PRIME") == [True]
            annotations = objects["Deployment"]["spec"]["template"]["metadata"]["annotations"]
            scrape = {
                "scheme": annotations["prometheus.io/scheme"],
                "port": "metrics",
                "path": "/metrics",
            }
            assert passes(server, {"httpGet": scrape})

            tensor = {"name": "NUMBER", "datatype": "INT32", "shape": [1], "data": [7919]}
            sent = topics.ask("is-prime", json.dumps({"inputs": [tensor]}))
            answer = json.loads(topics.next("pipeline.is-prime.outputs", sent).value)
            assert answer["outputs"][0]["data"] == [True]
