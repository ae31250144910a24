apiVersion: v2
name: ridealong
description: Protects pods' local data by policy, flushes it before a drain, and recovers from dead nodes.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
