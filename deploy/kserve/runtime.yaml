# Serves the Triton model repository of each InferenceService that says `runtime: pyruntime`.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: pyruntime
  annotations:
    # KServe then defaults to the V2 protocol, as it does for Triton.
    serving.kserve.io/server-type: tritonserver
spec:
  protocolVersions: [v2, grpc-v2, v1]
  # None is selected automatically, so installing this moves no existing service.
  supportedModelFormats:
    - {name: triton, version: "2"}
    - {name: onnx, version: "1"}
    - {name: pytorch, version: "1"}
    - {name: tensorflow, version: "2"}
    - {name: tensorrt, version: "10"}
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8002"
  containers:
    - name: kserve-container
      image: pyruntime:0.1.0
      args:
        - --model-repository=/mnt/models
        - --http-port=8080
        - --grpc-port=9000
        # Together within the 30 s that a pod has to stop.
        - --exit-delay-secs=5
        - --exit-timeout-secs=23
      # KServe's own probe is by TCP, which passes while the models are still loading.
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        timeoutSeconds: 3
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
