# Reserves 30 GiB of the volume group `ssd`. Making the volume is up to you; see docs/lvm.md.
apiVersion: v1
kind: Pod
metadata:
  name: disk
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, 'echo 30 GiB are reserved; sleep 3600']
      resources:
        limits:
          carina.storage.io/ssd: 30
