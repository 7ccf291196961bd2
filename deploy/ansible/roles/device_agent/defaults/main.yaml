# The .deb or .rpm from `make packages`, as a path on the machine that runs Ansible.
# Empty: leave the installed release as it is.
device_agent_package: ""

# The content of /etc/device-agent/config.yaml, the same for every node.
# Unset: keep the node's own file, which the installation writes from what it finds there.
device_agent_config:

# The content of /etc/device-agent/config.d/50-ansible.yaml, for a group or a single host.
device_agent_drop_in: {}

# How long to wait for the agent to be ready, which takes a running kubelet.
device_agent_ready_seconds: 120
