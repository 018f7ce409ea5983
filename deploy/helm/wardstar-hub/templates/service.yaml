apiVersion: v1
kind: Service
metadata:
  {{- include "hub.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "hub.selector" . | nindent 4 }}
  ports: [{name: https, appProtocol: https, port: {{ .Values.service.port }}, targetPort: https}]
