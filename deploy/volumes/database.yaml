# A class for the pool `ssd`, and a StatefulSet with 30 GiB of it. See docs/volumes.md.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: ssd
provisioner: lvm.device-agent
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  pool: ssd
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: database
spec:
  selector:
    matchLabels: {app: database}
  template:
    metadata:
      labels: {app: database}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -c, 'date >>/data/starts; cat /data/starts; sleep 3600']
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: ssd
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 30Gi}
