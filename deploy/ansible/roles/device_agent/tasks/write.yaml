- name: Make the directory for drop-ins
  ansible.builtin.file:
    path: "{{ directory }}/config.d"
    state: directory
    mode: "0755"

- name: Write the files
  ansible.builtin.copy:
    dest: "{{ directory }}/{{ item.key }}"
    content: "# Written by Ansible.\n{{ item.value | to_nice_yaml(indent=2) }}"
    mode: "0644"
  loop: "{{ _device_agent_files | dict2items }}"
  when: item.value is mapping
  loop_control:
    label: "{{ item.key }}"
