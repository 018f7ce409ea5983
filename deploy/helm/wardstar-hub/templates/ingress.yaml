{{- if .Values.ingress.enabled }}
{{- $host := (urlParse .Values.url).hostname }}
{{- $annotations := deepCopy .Values.ingress.annotations }}
{{- if eq .Values.ingress.controller "ingress-nginx" }}
{{- $needed := dict "proxy-request-buffering" "off" "proxy-buffering" "off" "proxy-http-version" "1.1" "proxy-body-size" "0" "proxy-read-timeout" "45" "backend-protocol" "HTTPS" }}
{{- range $name, $value := $needed }}
{{- $key := print "nginx.ingress.kubernetes.io/" $name }}
{{- if ne (dig $key $value $annotations) $value }}
{{- fail (printf "the hub needs %s to be %q; take it out of ingress.annotations" $key $value) }}
{{- end }}
{{- $_ := set $annotations $key $value }}
{{- end }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "hub.metadata" . | nindent 2 }}
  annotations: {{ toJson $annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls: [{hosts: [{{ quote $host }}], secretName: {{ quote .Values.tlsSecret }}}]
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ quote .Release.Name }}, port: {name: https}}}
{{- end }}
