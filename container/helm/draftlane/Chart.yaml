apiVersion: v2
name: draftlane
description: LLM serving that makes speculative decoding pay without hand tuning
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"
