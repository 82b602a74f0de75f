"""What the components share: settings, messages, the bus, live policy and Dynamo's runtime."""
