apiVersion: v2
name: e2b-compat
description: A self-hosted microVM sandbox server that the unmodified E2B SDK runs against
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
