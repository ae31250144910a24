# Prometheus rules for clusters with the volume type. alerts.yaml covers each claim's saving.
groups:
  - name: ridealong-volume-type
    rules:
      - alert: RidealongClaimNotProtected
        expr: ridealong_condition_since_seconds{type="not_protected"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A pod has {{ $labels.claim }}, and nothing is saving it"
      - alert: RidealongPoolLow
        expr: ridealong_pool_low == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The node of {{ $labels.pod }} is running out of room for volumes"
      - alert: RidealongClaimDoesNotFit
        expr: ridealong_condition_since_seconds{type="pool_full"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.claim }} does not fit on its pod's node"
      - alert: RidealongUnsavedWorkOnNode
        expr: ridealong_pool_unsaved_images > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The node of {{ $labels.pod }} has the only copy of some writes, so keep it"
      - alert: RidealongImageSetAside
        expr: ridealong_pool_set_aside_images > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} could not read an image, which may hold unsaved work"
      - alert: RidealongClaimUntraced
        expr: ridealong_condition_since_seconds{type="untraced"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Each commit of {{ $labels.claim }} reads its changed files whole"
      - alert: RidealongMissedWrite
        expr: ridealong_condition_since_seconds{type="missed_write"}
        labels: {severity: critical}
        annotations:
          summary: "A file of {{ $labels.claim }} changed with no write to show why"
      - alert: RidealongStandbyBehind
        expr: ridealong_standby_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The standby of {{ $labels.claim }} on {{ $labels.node }} lags, so a move would be slow"
