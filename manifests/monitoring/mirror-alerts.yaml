# Prometheus rules for `ridealong mirror --schedule`. The three hours suit an hourly schedule.
groups:
  - name: ridealong-mirror
    rules:
      - alert: RidealongCopyOld
        expr: ridealong_mirror_copy_age_seconds > 3 * 3600
        labels: {severity: critical}
        annotations:
          summary: "The second copy of {{ $labels.name }} is {{ $value | humanizeDuration }} old"
      - alert: RidealongMirrorFailing
        expr: time() - ridealong_mirror_last_success_timestamp_seconds > 2 * 3600
        for: 1h
        labels: {severity: critical}
        annotations:
          summary: "Some names have no current second copy; see the log of {{ $labels.pod }}"
      - alert: RidealongMirrorDown
        expr: >-
          max by (copy) (max_over_time(ridealong_mirror_last_success_timestamp_seconds[1d]))
          unless max by (copy) (ridealong_mirror_last_success_timestamp_seconds)
          or on () absent(ridealong_mirror_last_success_timestamp_seconds)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "A mirror is not running, so the second copy {{ $labels.copy }} is growing old"
      - alert: RidealongSourceSetBack
        expr: time() - (ridealong_mirror_setback_timestamp_seconds > 0) < 86400
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} was destroyed, begun anew or put back; see the log of {{ $labels.pod }}"
