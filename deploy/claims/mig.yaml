# A MIG instance of one profile. It needs a migStrategy other than none.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig
spec:
  spec:
    devices:
      requests:
        - name: device
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes["gpu.nvidia.com"].profile == "1g.5gb"
---
apiVersion: v1
kind: Pod
metadata:
  name: mig
spec:
  restartPolicy: Never
  resourceClaims:
    - name: device
      resourceClaimTemplateName: mig
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep NVIDIA"]
      resources:
        claims:
          - name: device
