image:
  repository: pyruntime
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

replicas: 1  # unless autoscaling is enabled

models:
  # Any volume source, such as {persistentVolumeClaim: {claimName: models}}, that holds a repository.
  volume: {}
  # Further repositories: URLs, such as s3://bucket/models, or folders in the image.
  repositories: []
  # With none, a change to graphs.files replaces the pods. With poll, they follow it in place.
  controlMode: none
  # A pod whose models have not loaded by then is restarted.
  loadTimeoutSeconds: 600

graphs:
  # KServe and Seldon manifests, as NAME: TEXT, for example from --set-file graphs.files.NAME=PATH.
  files: {}
  # A ConfigMap of your own, whose keys end in .yaml, .yml or .json.
  configMap: ""

# The pod's grace period is their sum, and 5 s more.
drain:
  delaySeconds: 5  # it goes on serving, while the cluster stops sending it new connections
  timeoutSeconds: 30  # then open requests have this long

autoscaling:
  enabled: false  # it needs the metric of deploy/prometheus-adapter.yaml
  minReplicas: 1
  maxReplicas: 8
  queueTimeMicroseconds: 20000

gpu:
  count: 0
  runtimeClassName: ""

kafka:
  bootstrapServers: ""  # turns Kafka on
  topicPrefix: seldon
  namespace: ""  # the release's
  consumerGroup: ""  # the Deployment's name
  steps: false
  # A Secret with the key kafka.properties. Its other keys are files in /etc/pyruntime/kafka.
  propertiesSecret: ""

tls:
  secret: ""  # of the type kubernetes.io/tls, for HTTP and gRPC
  metrics: true  # and for metrics

keys:
  secret: ""  # with the key restricted-apis, which has one APIS:KEY=VALUE on each line

service:
  type: ClusterIP
  headless: false  # its name then resolves to every pod, for clients that balance their calls
  sessionAffinity: None  # ClientIP keeps each client, and so its sequences, on one pod
  annotations: {}

# Memory covers the models, the pool (up to 2 GiB) and what waits (up to 512 MiB).
resources:
  requests: {cpu: 1, memory: 2Gi}

extraArgs: []
env: []
envFrom: []
extraVolumes: []
extraVolumeMounts: []
serviceAccountName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}

podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
