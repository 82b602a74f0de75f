"""The relay to Dynamo's HTTP service."""
