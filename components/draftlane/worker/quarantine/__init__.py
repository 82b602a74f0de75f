"""Takes a worker whose drafter has broken out of its lane, until probes show that it has recovered."""
