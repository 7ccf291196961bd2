# yaml-language-server: $schema=../config.schema.json
# Two volume groups. See docs/lvm.md.
plugins:
  lvm:
    pools:
      - volumeGroup: ssd
      - volumeGroup: hdd
        resourceName: example.com/bulk
        reserved: 100Gi
        unit: 10Gi
