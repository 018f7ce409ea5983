{{- /* Not a volumeClaimTemplate, which would give a second replica a second budget. */ -}}
{{- if not .Values.volume.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "node.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.volume.accessMode }}]
  {{- with .Values.volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.volume.size }}}
{{- end }}
