"""What the scripts in launch/ run, and the supervisor of every child process that Draftlane starts.

A launch is planned and then either printed or run. Planning comes before setup, so only `run`, `readiness`
and `nats_etcd_admin` may import anything beyond the standard library.
"""
