"""What the n-gram drafter would gain on logged conversations, found with a tokenizer and no model."""
