# A whole A100, on a node that may have other models too.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-model
spec:
  spec:
    devices:
      requests:
        - name: device
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes["gpu.nvidia.com"].productName.contains("A100")
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-model
spec:
  restartPolicy: Never
  resourceClaims:
    - name: device
      resourceClaimTemplateName: gpu-model
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep NVIDIA"]
      resources:
        claims:
          - name: device
