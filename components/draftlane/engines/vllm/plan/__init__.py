"""Plans and checks a launch of vLLM, before any weights are loaded."""
