# Finds the agents through the cluster's Nodes. Prometheus needs list and watch on nodes.
scrape_configs:
  - job_name: device-agent
    kubernetes_sd_configs:
      - role: node
        # Outside the cluster:
        # kubeconfig_file: /etc/prometheus/kubeconfig
        # If only some nodes have an agent, label them and select on it:
        # selectors: [{role: node, label: device-agent=true}]
    relabel_configs:
      # Discovery gives kubelet's address, and the Node's name as `instance`.
      - source_labels: [__address__]
        regex: (.+):\d+
        replacement: $1:10270
        target_label: __address__
    # With http.certFile:
    # scheme: https
    # tls_config: {ca_file: /etc/prometheus/device-agent-ca.crt}
