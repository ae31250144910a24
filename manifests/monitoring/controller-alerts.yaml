# Prometheus rules for clusters that run the controller.
groups:
  - name: ridealong-controller
    rules:
      - alert: RidealongControllerDown
        expr: absent(ridealong_controller_acting == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the controller acts, so protected pods may be neither made nor moved
      - alert: RidealongFaultPersists
        expr: ridealong_controller_notified > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods have had {{ $labels.type }} for longer than their policy allows"
      - alert: RidealongRescheduleHeld
        expr: ridealong_controller_held > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} failing pods are not rescheduled: {{ $labels.reason }}"
      - alert: RidealongStandbyMissing
        expr: ridealong_controller_standbys{state="missing"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No node can keep {{ $value }} standby copies; see the claims' NoStandby Events"
