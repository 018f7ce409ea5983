apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "node.metadata" . | nindent 2 }}
data:
  node.yaml: {{ toYaml .Values.config | quote }}
