{{- $shared := eq (include "hub.kind" .) "Deployment" }}
apiVersion: apps/v1
kind: {{ include "hub.kind" . }}
metadata:
  {{- include "hub.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  {{- if $shared }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- else }}
  serviceName: {{ .Release.Name | quote }}
  # In order, an upgrade would wait for ever on a pod that is not ready.
  podManagementPolicy: Parallel
  {{- end }}
  selector:
    matchLabels:
      {{- include "hub.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "hub.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      # A Service named wardstar-hub would set WARDSTAR_HUB_PORT.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- if $shared }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "hub.selector" . | nindent 14 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # Whatever the policy, some drivers open every file to fsGroup at each mount.
        - name: make-private
          {{- include "hub.container" . | nindent 10 }}
          command: [sh, -c, "mkdir -p /state/hub && chmod -R u+rwX,go= /state/hub"]
          volumeMounts: [{name: state, mountPath: /state}]
      containers:
        - name: hub
          {{- include "hub.container" . | nindent 10 }}
          ports:
            - {name: https, containerPort: 8443}
            {{- if $shared }}
            - {name: peers, containerPort: 8444}
            {{- end }}
          {{- if .Values.maintenance }}
          command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
          {{- else }}
          command: [wardstar, hub, serve]
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- if $shared }}
          # Until the Service has stopped sending requests here.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          {{- end }}
          {{- end }}
          env:
            - {name: WARDSTAR_HUB_DIR, value: /state/hub}
            - {name: WARDSTAR_HUB_URL, value: {{ quote .Values.url }}}
            - {name: WARDSTAR_HUB_PORT, value: "8443"}
            {{- range $name, $value := merge (deepCopy .Values.settings) (dict "HOST" "0.0.0.0") }}
            - {name: WARDSTAR_HUB_{{ $name }}, value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}}
            {{- end }}
            {{- range $name, $_ := .Values.secrets }}
            - {name: WARDSTAR_HUB_{{ $name }}_FILE, value: /secrets/{{ $name }}}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: WARDSTAR_HUB_CERTIFICATE, value: /tls/tls.crt}
            - {name: WARDSTAR_HUB_KEY, value: /tls/tls.key}
            {{- end }}
            {{- if $shared }}
            - {name: WARDSTAR_HUB_PEER_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: WARDSTAR_HUB_PEER_PORT, value: "8444"}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          # No subPath, which would freeze a certificate as it was at the start.
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: scratch, mountPath: /tmp}
            {{- if .Values.secrets }}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- if $shared }}
        - {name: state, emptyDir: {}}
        {{- else }}
        - {name: state, persistentVolumeClaim: {claimName: {{ include "hub.claim" . | quote }}}}
        {{- end }}
        - {name: scratch, emptyDir: {}}
        {{- with .Values.secrets }}
        - name: secrets
          projected:
            defaultMode: 0440
            sources:
              {{- range $name, $source := . }}
              - secret: {name: {{ quote $source.name }}, items: [{key: {{ quote $source.key }}, path: {{ $name }}}]}
              {{- end }}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
