"""The routes for operators: status, policy, metrics and the console."""
