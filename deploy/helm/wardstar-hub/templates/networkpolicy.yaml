{{- if .Values.networkPolicy.enabled }}
{{- $shared := eq (include "hub.kind" .) "Deployment" }}
{{- $own := dict "matchLabels" (include "hub.selector" . | fromYaml) | toJson }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "hub.metadata" . | nindent 2 }}
spec:
  podSelector: {{ $own }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{protocol: TCP, port: 8443}]
      {{- with .Values.networkPolicy.from }}
      from: {{ toJson . }}
      {{- end }}
    {{- if $shared }}
    - from: [{podSelector: {{ $own }}}]
      ports: [{protocol: TCP, port: 8444}]
    {{- end }}
  egress:
    - to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}}]
      ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
    {{- if $shared }}
    - to: [{podSelector: {{ $own }}}]
      ports: [{protocol: TCP, port: 8444}]
    {{- end }}
    {{- range .Values.networkPolicy.egress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
