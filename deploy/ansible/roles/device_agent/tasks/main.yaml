- name: Look for an installed agent
  ansible.builtin.stat:
    path: "{{ _device_agent }}"
  register: _device_agent_before

# So that a new agent never offers devices under other settings. Its installation checks the files.
- name: Write the first configuration
  ansible.builtin.include_tasks: write.yaml
  vars:
    directory: /etc/device-agent
  when: not _device_agent_before.stat.exists

- name: Install or upgrade the package
  ansible.builtin.include_tasks: package.yaml
  when: device_agent_package | length > 0

- name: Change the configuration
  ansible.builtin.include_tasks: configure.yaml
  when: _device_agent_before.stat.exists

- name: Wait until the agent is ready
  ansible.builtin.command: "{{ _device_agent }} status --output json"
  register: _device_agent_status
  changed_when: false
  retries: "{{ (device_agent_ready_seconds | int) // 2 }}"
  delay: 2
  until: >-
    _device_agent_status.rc == 0
    and not (_device_agent_status.stdout | from_json).waitingFor
    and not (_device_agent_status.stdout | from_json).configError
  when: not ansible_check_mode
