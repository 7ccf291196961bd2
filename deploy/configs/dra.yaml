# yaml-language-server: $schema=../config.schema.json
# A GPU node on Kubernetes 1.34 or later, whose pods claim the memory and cores that they need.
# Apply the DeviceClasses once: device-agent manifests | kubectl apply -f -
plugins:
  vgpu:
    frontEnd: dra
    limitLibrary: /usr/local/vgpu/libvgpu.so
