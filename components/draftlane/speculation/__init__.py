"""Pure logic about speculative decoding: no I/O, no vLLM, no Dynamo."""
