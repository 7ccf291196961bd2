# yaml-language-server: $schema=../config.schema.json
# Four pods to a GPU, each held to a quarter of its memory. See docs/vgpu.md.
plugins:
  vgpu:
    splitCount: 4
    limitLibrary: /usr/local/vgpu/libvgpu.so
    deviceListStrategy: cdi
