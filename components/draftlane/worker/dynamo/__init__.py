"""The worker's side of Dynamo: its endpoint, its model card and the wire format."""
