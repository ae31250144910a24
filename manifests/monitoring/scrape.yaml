# Prometheus's settings for sidecars, node plugins and the controller.
# Its service account must be allowed to list and watch pods.
scrape_configs:
  - job_name: ridealong
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      # A sidecar is an init container, so a rule that drops those would drop every sidecar.
      - source_labels:
          - __meta_kubernetes_pod_container_name
          - __meta_kubernetes_pod_container_port_name
        regex: .*;ridealong|ridealong;metrics
        action: keep
      # A finished pod keeps its address, and would count as one that does not answer.
      - source_labels: [__meta_kubernetes_pod_phase]
        regex: Succeeded|Failed
        action: drop
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: pod
