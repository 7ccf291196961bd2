# A pod as it is written for HAMi. It needs controllers.gpuWebhook, which turns it into a claim.
apiVersion: v1
kind: Pod
metadata:
  name: hami
  annotations:
    nvidia.com/use-gputype: T4,A100
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, "env | grep -e NVIDIA -e CUDA"]
      resources:
        limits:
          nvidia.com/gpu: 2
          nvidia.com/gpumem: 3000
          nvidia.com/gpucores: 20
