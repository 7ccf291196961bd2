_device_agent: /usr/local/bin/device-agent
_device_agent_files:
  config.yaml: "{{ device_agent_config }}"
  config.d/50-ansible.yaml: "{{ device_agent_drop_in }}"
