{{- if .Values.networkPolicy.enabled }}
{{- if not .Values.networkPolicy.egress }}
{{- fail "the node could reach nothing; give networkPolicy.egress the rules for the hub and the data sources" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "node.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "node.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  egress:
    - to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}}]
      ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
    {{- toYaml .Values.networkPolicy.egress | nindent 4 }}
{{- end }}
