{{- define "pyruntime.name" -}}
{{- $name := ternary .Release.Name (printf "%s-pyruntime" .Release.Name) (contains "pyruntime" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "pyruntime.selector" -}}
app.kubernetes.io/name: pyruntime
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "pyruntime.metadata" -}}
name: {{ include "pyruntime.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "pyruntime.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The server's flags, as a YAML list. A flag's last value counts, so extraArgs has the last word. */}}
{{- define "pyruntime.args" -}}
{{- $models := .Values.models }}
{{- if not (or $models.volume $models.repositories .Values.graphs.files .Values.graphs.configMap .Values.extraArgs) }}
  {{- fail "there is nothing to serve: set models.volume, models.repositories, graphs.files or graphs.configMap" }}
{{- end -}}
- --http-address=0.0.0.0
- --grpc-address=0.0.0.0
- --metrics-address=0.0.0.0
- --exit-delay-secs={{ int .Values.drain.delaySeconds }}
- --exit-timeout-secs={{ int .Values.drain.timeoutSeconds }}
- --model-control-mode={{ $models.controlMode }}
{{- if $models.volume }}
- --model-repository=/models
{{- end }}
{{- range $models.repositories }}
- {{ print "--model-repository=" . | quote }}
{{- end }}
{{- if .Values.graphs.files }}
- --graph=/etc/pyruntime/graphs
{{- end }}
{{- if .Values.graphs.configMap }}
- --graph=/etc/pyruntime/own-graphs
{{- end }}
{{- if .Values.tls.secret }}
{{- range list "http" "grpc" }}
- --{{ . }}-use-ssl=true
- --{{ . }}-server-cert=/etc/pyruntime/tls/tls.crt
- --{{ . }}-server-key=/etc/pyruntime/tls/tls.key
{{- end }}
- --metrics-use-ssl={{ .Values.tls.metrics }}
{{- end }}
{{- if .Values.keys.secret }}
- --restricted-api-file=/etc/pyruntime/keys/restricted-apis
{{- end }}
{{- with .Values.kafka }}
{{- if .bootstrapServers }}
- {{ print "--kafka-bootstrap-servers=" .bootstrapServers | quote }}
- {{ print "--kafka-topic-prefix=" .topicPrefix | quote }}
- {{ print "--kafka-namespace=" (.namespace | default $.Release.Namespace) | quote }}
- {{ print "--kafka-consumer-group=" (.consumerGroup | default (include "pyruntime.name" $)) | quote }}
- --kafka-steps={{ .steps }}
{{- if .propertiesSecret }}
- --kafka-properties=/etc/pyruntime/kafka/kafka.properties
{{- end }}
{{- end }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* What the container reads: each volume's name, path and source. */}}
{{- define "pyruntime.inputs" -}}
{{- with .Values.models.volume }}
models: {path: /models, source: {{ toJson . }}}
{{- end }}
{{- if .Values.graphs.files }}
graphs: {path: /etc/pyruntime/graphs, source: {configMap: {name: {{ include "pyruntime.name" . }}}}}
{{- end }}
{{- with .Values.graphs.configMap }}
own-graphs: {path: /etc/pyruntime/own-graphs, source: {configMap: {name: {{ quote . }}}}}
{{- end }}
{{- with .Values.tls.secret }}
tls: {path: /etc/pyruntime/tls, source: {secret: {secretName: {{ quote . }}}}}
{{- end }}
{{- with .Values.keys.secret }}
keys: {path: /etc/pyruntime/keys, source: {secret: {secretName: {{ quote . }}}}}
{{- end }}
{{- with .Values.kafka.propertiesSecret }}
kafka: {path: /etc/pyruntime/kafka, source: {secret: {secretName: {{ quote . }}}}}
{{- end }}
{{- end }}
