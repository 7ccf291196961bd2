# yaml-language-server: $schema=../config.schema.json
# A host that runs Intel's operator and the FPGA webhook for the cluster. See docs/operator.md.
kubeconfig: /etc/device-agent/kubeconfig
controllers:
  operator:
    enabled: true
  fpgaWebhook:
    enabled: true
  webhookServer:
    url: https://10.0.0.5:9443
    caFile: /etc/device-agent/tls/ca.crt
    certFile: /etc/device-agent/tls/tls.crt
    keyFile: /etc/device-agent/tls/tls.key
