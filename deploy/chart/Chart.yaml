apiVersion: v2
name: rumor
description: The coordinator of Rumor, which launches and heals decentralized training jobs
type: application
version: 0.4.0
appVersion: 0.4.0
