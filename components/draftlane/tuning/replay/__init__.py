"""`tune --replay`: a sweep whose load is recorded traffic, at its own pace and settings."""
