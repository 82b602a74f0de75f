groups:
  - name: draftlane
    rules:
      - alert: DraftlaneFrontendDown
        expr: up{job="draftlane"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses Prometheus's key."

      - alert: DraftlaneNotReady
        expr: draftlane_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no worker that can serve."

      - alert: DraftlaneRequestsFail
        expr: sum(rate(draftlane_request_errors_total{status=~"5.."}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests fail even after retries. See the logs of the frontend and the workers.

      - alert: DraftlaneOverloaded
        expr: sum by (key_name, limit) (rate(draftlane_refused_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests of '{{ $labels.key_name }}' are turned away. Add workers, or raise {{ $labels.limit }}."

      - alert: DraftlaneTeamWaits
        expr: histogram_quantile(0.9, sum by (key_name, model_name, le) (rate(draftlane_queue_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests of '{{ $labels.key_name }}' wait over 10 s for {{ $labels.model_name }}. Add workers."

      - alert: DraftlaneFileProblem
        expr: draftlane_file_problem == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its {{ $labels.file }}. `draftlane status` says why."

      - alert: DraftlaneCacheFull
        expr: max by (model_name, lane, worker) (vllm:kv_cache_usage_perc) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.worker }} is full, so requests queue. Add workers to {{ $labels.lane }}."

      - alert: DraftlaneWorkerWithdrawn
        expr: max by (model_name, lane, worker) (draftlane_worker_withdrawn) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The drafter of {{ $labels.worker }} accepts far less than its peers'. Restart that worker."

      - alert: DraftlaneLaneLoses
        expr: 1 - avg by (model_name, lane) (avg_over_time(draftlane_speedup[2m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.lane }} is slower than it would be without drafts. If its depth is pinned, run
            `draftlane policy {{ $labels.model_name }} --lane {{ $labels.lane }} --depth auto`.
            Otherwise give that command `--depth 0`, or `--weight 0` for a lane of another engine.

      - alert: DraftlaneAcceptanceDropped
        expr: max by (model_name, lane) (draftlane_acceptance_dropped) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Acceptance has dropped on all of {{ $labels.lane }}. Run `draftlane tune` on recent prompts."
