# yaml-language-server: $schema=../config.schema.json
# Offers this node's idle CPU and memory to batch pods, with kubelet's credentials and without
# Koordinator. See docs/node-resources.md.
controllers:
  nodeResource:
    enabled: true
    colocation:
      enable: true
    # Takes them back when the main workload returns. See docs/qos.md.
    resourceThreshold:
      enable: true
