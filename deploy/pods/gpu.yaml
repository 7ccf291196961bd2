# One GPU, or one slice of a GPU if plugins.vgpu.splitCount is above 1.
apiVersion: v1
kind: Pod
metadata:
  name: gpu
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, 'env | grep -e NVIDIA -e CUDA; sleep 3600']
      resources:
        limits:
          nvidia.com/gpu: 1
