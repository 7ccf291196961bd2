# An FPGA port that holds one function.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: fpga
spec:
  spec:
    devices:
      requests:
        - name: device
          exactly:
            deviceClassName: fpga.intel.com
            selectors:
              - cel:
                  expression: >-
                    device.attributes["fpga.intel.com"].afuId == "d8424dc4a4a3c413f89e433683f9040b"
---
apiVersion: v1
kind: Pod
metadata:
  name: fpga
spec:
  restartPolicy: Never
  resourceClaims:
    - name: device
      resourceClaimTemplateName: fpga
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "ls /dev"]
      resources:
        claims:
          - name: device
