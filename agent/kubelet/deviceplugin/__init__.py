"""The device-plugin front end: kubelet's gRPC calls, turned into a plugin's."""
