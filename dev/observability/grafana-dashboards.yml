apiVersion: 1
providers:
  - name: Draftlane
    options:
      path: /var/lib/grafana/dashboards
