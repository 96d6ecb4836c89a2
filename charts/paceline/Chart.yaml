apiVersion: v2
name: paceline
description: Fast, checked collectives for training jobs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
