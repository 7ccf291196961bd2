# An Arria 10 port that holds the function NLB0. `device-agent status` shows the names of yours.
apiVersion: v1
kind: Pod
metadata:
  name: fpga
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, 'ls /dev; sleep 3600']
      resources:
        limits:
          fpga.intel.com/af-695.d84.aVKNtusxV3qMNmj5-qCB9thCTcSko8QT-J5DNoP5BAs: 1
