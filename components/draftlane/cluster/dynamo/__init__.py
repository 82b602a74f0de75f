"""Dynamo's runtime: discovery, leases and RPC."""
