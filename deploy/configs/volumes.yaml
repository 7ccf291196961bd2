# yaml-language-server: $schema=../config.schema.json
# A node that makes volumes, from one volume group and one thin pool. See docs/volumes.md.
plugins:
  lvm:
    pools:
      - volumeGroup: ssd
        volumes: true
      - volumeGroup: hdd
        name: bulk
        thinPool: thin
        overprovision: 2
        volumes: true
