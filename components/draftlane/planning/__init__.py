"""From what the operator typed to one `EngineConfig`."""
