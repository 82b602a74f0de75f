"""Everything that is looked at before an engine starts: files, the hub and the machine. No torch."""
