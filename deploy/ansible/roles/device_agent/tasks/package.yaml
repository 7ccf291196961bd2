- name: Make a directory for the package
  ansible.builtin.file:
    path: /var/cache/device-agent
    state: directory
    mode: "0755"

- name: Copy the package to the node
  ansible.builtin.copy:
    src: "{{ device_agent_package }}"
    dest: /var/cache/device-agent/package{{ device_agent_package | splitext | last }}
    mode: "0644"
  register: _device_agent_copy

# In check mode, a package that was not copied cannot be looked at.
- name: Install the package
  ansible.builtin.include_tasks: "{{ 'deb' if device_agent_package.endswith('.deb') else 'rpm' }}.yaml"
  when: not (ansible_check_mode and _device_agent_copy.changed)
