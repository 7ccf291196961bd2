# 6 GiB and 30 % of the cores of a GPU. It needs limitLibrary and the gate DRAConsumableCapacity.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-share
spec:
  spec:
    devices:
      requests:
        - name: device
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity:
              requests: {memory: 6Gi, cores: 30}
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-share
spec:
  restartPolicy: Never
  resourceClaims:
    - name: device
      resourceClaimTemplateName: gpu-share
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep -e NVIDIA -e CUDA"]
      resources:
        claims:
          - name: device
