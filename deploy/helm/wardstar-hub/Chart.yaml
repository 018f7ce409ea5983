apiVersion: v2
name: wardstar-hub
description: A Wardstar hub, as one pod on a volume or as replicas on PostgreSQL and S3
version: 0.1.0
kubeVersion: ">=1.29.0-0"
