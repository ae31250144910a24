# Prometheus rules for `ridealong verify --trial-restore`. The eight days suit a daily or weekly drill.
groups:
  - name: ridealong-drill
    rules:
      - alert: RidealongDrillFailed
        expr: ridealong_last_drill_success == 0
        labels: {severity: critical}
        annotations:
          summary: "The last restore drill of {{ or $labels.claim $labels.name $labels.pod }} failed"
      - alert: RidealongDrillOverdue
        expr: time() - ridealong_last_drill_success_timestamp_seconds > 8 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "No restore drill of {{ or $labels.claim $labels.name $labels.pod }} has passed for over a week"
