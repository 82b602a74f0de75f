"""What can be told about a model or a drafter from its config and its tensors' names and shapes."""
