# Required. Built from deploy/Dockerfile, and best named by digest.
image: ""
imagePullSecrets: []

# Required. Where nodes and researchers reach the hub. Invitations carry it, so it must last.
url: ""

# More than one needs `secrets.DATABASE_URL` and `settings.S3_BUCKET`.
replicas: 1

# The hub's settings, without WARDSTAR_HUB_, such as `RETENTION_DAYS: 365`.
settings:
  LOG_FORMAT: json

# Its secret settings, by reference, such as `DATABASE_URL: {name: SECRET, key: KEY}`.
secrets: {}

# A Secret of type kubernetes.io/tls for the host in `url`. Without one, the hub has a CA of its own.
tlsSecret: ""

service:
  type: ClusterIP
  port: 443
  annotations: {}

# Needs `tlsSecret`: the ingress speaks TLS to the hub too.
ingress:
  enabled: false
  className: ""
  # Required. An ingress must never write a request's body to disk, since masked answers add up to the exact sum.
  #   ingress-nginx   the chart turns its buffering off
  #   other           you have seen to that, and to HTTPS to the hub, a timeout over 20 s and no limit on bodies
  controller: ""
  annotations: {}

# Without PostgreSQL, this holds all the hub's state. Uninstalling keeps it.
volume:
  size: 20Gi
  storageClass: ""
  accessMode: ReadWriteOnce  # Or ReadWriteOncePod, where the driver has it.
  existingClaim: ""

networkPolicy:
  enabled: true
  # Who may reach the hub's port. Empty means anyone.
  from: []
  # The rules that reach PostgreSQL, S3 and the identity provider. DNS in kube-system is always open.
  egress: []

# Starts the pod without the hub, for `wardstar hub restore`.
maintenance: false

# A script's aggregator may take SANDBOX_MEMORY_MIB, 4 GiB by default.
resources:
  requests: {cpu: 500m, memory: 1Gi}
  limits: {memory: 8Gi}

env: []
extraVolumes: []
extraVolumeMounts: []
serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
