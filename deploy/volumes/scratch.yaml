# Gets 30 GiB of the pool `ssd` at /work, for as long as it lives. See docs/volumes.md.
apiVersion: v1
kind: Pod
metadata:
  name: scratch
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, 'df -h /work; sleep 3600']
      resources:
        limits:
          carina.storage.io/ssd: 30
      volumeMounts:
        - {name: work, mountPath: /work}
  volumes:
    - name: work
      csi:
        driver: lvm.device-agent
        volumeAttributes: {pool: ssd}
