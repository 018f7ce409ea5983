{{- $shared := eq (include "hub.kind" .) "Deployment" }}
{{- $policy := .Values.networkPolicy }}

{{- if ne $shared (hasKey .Values.settings "S3_BUCKET") }}
{{- fail "give both secrets.DATABASE_URL and settings.S3_BUCKET, or neither" }}
{{- end }}
{{- if and (gt (int .Values.replicas) 1) (not $shared) }}
{{- fail "replicas share PostgreSQL and S3; give secrets.DATABASE_URL and settings.S3_BUCKET, or keep one replica" }}
{{- end }}
{{- if and $policy.enabled (not $policy.egress) (or $shared .Values.settings.OIDC_ISSUER) }}
{{- fail "the hub could not reach its database, bucket or identity provider; give networkPolicy.egress their rules" }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.tlsSecret) }}
{{- fail "an ingress cannot show the hub's own CA; give tlsSecret, or use service.type LoadBalancer in its place" }}
{{- end }}
{{- if and .Values.ingress.enabled (not .Values.ingress.controller) }}
{{- fail "an ingress must not write request bodies to disk; set ingress.controller to ingress-nginx, or to other once yours does not" }}
{{- end }}

{{- if lookup "apps/v1" (ternary "StatefulSet" "Deployment" $shared) .Release.Namespace .Release.Name }}
{{- fail "between a volume and PostgreSQL, the hub would start empty; keep secrets.DATABASE_URL as it was, or uninstall first" }}
{{- end }}
{{- range dig "spec" "template" "spec" "volumes" list (lookup "apps/v1" "StatefulSet" .Release.Namespace .Release.Name) }}
{{- if and (eq .name "state") (ne (dig "persistentVolumeClaim" "claimName" "" .) (include "hub.claim" $)) }}
{{- fail (printf "the hub is on the claim %s, and this upgrade would leave it behind; keep volume.existingClaim as it was, or uninstall first" .persistentVolumeClaim.claimName) }}
{{- end }}
{{- end }}
