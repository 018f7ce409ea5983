apiVersion: v2
name: wardstar-node
description: A hospital's Wardstar node
version: 0.1.0
kubeVersion: ">=1.29.0-0"
