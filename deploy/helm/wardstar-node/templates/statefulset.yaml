{{- $claim := include "node.claim" . }}
{{- range dig "spec" "template" "spec" "volumes" list (lookup "apps/v1" "StatefulSet" .Release.Namespace .Release.Name) }}
{{- if and (eq .name "state") (ne (dig "persistentVolumeClaim" "claimName" "" .) $claim) }}
{{- fail (printf "the ledger is on the claim %s, and this upgrade would leave it behind; keep volume.existingClaim as it was, or uninstall first" .persistentVolumeClaim.claimName) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "node.metadata" . | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ .Release.Name | quote }}
  # In order, an upgrade would wait for ever on a pod that is not ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "node.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "node.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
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
          {{- include "node.container" . | nindent 10 }}
          command: [sh, -c, "mkdir -p /state/node && chmod -R u+rwX,go= /state/node"]
          volumeMounts: [{name: state, mountPath: /state}]
      containers:
        - name: node
          {{- include "node.container" . | nindent 10 }}
          {{- if .Values.maintenance }}
          command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
          {{- else }}
          command: [wardstar, node, serve, --config, /config/node.yaml, --invitation-file, /invitation/invitation]
          startupProbe:
            exec: {command: [wardstar, node, health, --alive]}
            periodSeconds: 5
            timeoutSeconds: 20
            failureThreshold: 60
          livenessProbe:
            exec: {command: [wardstar, node, health, --alive]}
            periodSeconds: 60
            timeoutSeconds: 20
            failureThreshold: 5
          readinessProbe:
            exec: {command: [wardstar, node, health]}
            periodSeconds: 20
            timeoutSeconds: 20
          {{- end }}
          env:
            - {name: WARDSTAR_NODE_DIR, value: /state/node}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          # No subPath, which would freeze a file as it was at the start.
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: scratch, mountPath: /tmp}
            - {name: config, mountPath: /config, readOnly: true}
            {{- if .Values.invitationSecret }}
            - {name: invitation, mountPath: /invitation, readOnly: true}
            {{- end }}
            {{- range $index, $name := .Values.secrets }}
            - {name: secret-{{ $index }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: {{ quote $claim }}}}
        - {name: scratch, emptyDir: {}}
        - {name: config, configMap: {name: {{ quote .Release.Name }}}}
        {{- with .Values.invitationSecret }}
        - {name: invitation, secret: {secretName: {{ quote . }}, optional: true, defaultMode: 0440}}
        {{- end }}
        {{- range $index, $name := .Values.secrets }}
        - {name: secret-{{ $index }}, secret: {secretName: {{ quote $name }}, defaultMode: 0440}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
