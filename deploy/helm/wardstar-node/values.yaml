# Required. Built from deploy/Dockerfile, and best named by digest.
image: ""
imagePullSecrets: []

# node.yaml, in which `noise_by` is required. Write paths in full.
config: {}

# A Secret with the key `invitation`. It is read until the node has joined, and can then be deleted.
invitationSecret: ""

# Secrets to mount, each key at /secrets/NAME/KEY, for `{file: PATH}` and `ca_file` in `config`.
secrets: []

# Holds the ledger, the keys and copies of patient data: choose encrypted block storage. Uninstalling keeps it.
volume:
  size: 20Gi
  storageClass: ""
  accessMode: ReadWriteOnce  # Or ReadWriteOncePod, where the driver has it.
  existingClaim: ""

networkPolicy:
  enabled: true
  # Required: the rules that reach the hub or the proxy, and the data sources. DNS in kube-system is always open.
  egress: []

# Starts the pod without the node, for `wardstar node renew`, `restore` and `join`.
maintenance: false

# A script may take `config.sandbox.memory_mib`, 4 GiB by default, beside the tables that the node holds.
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
