"""The OpenAI-compatible HTTP edge, and Dynamo's pipeline behind it."""
