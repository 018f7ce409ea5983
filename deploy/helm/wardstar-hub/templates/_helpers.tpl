{{- define "hub.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "hub.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "hub.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "hub.claim" -}}
{{ .Values.volume.existingClaim | default .Release.Name }}
{{- end }}

{{- define "hub.container" -}}
image: {{ .Values.image | quote }}
resources: {{ toJson .Values.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- /* On PostgreSQL and S3 a pod keeps nothing. */}}
{{- define "hub.kind" -}}
{{ ternary "Deployment" "StatefulSet" (hasKey .Values.secrets "DATABASE_URL") }}
{{- end }}
