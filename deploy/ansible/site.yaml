# ansible-playbook -i INVENTORY site.yaml
#
# A few nodes at a time. The first node that fails ends the run, and the others stay as they are.
- name: Install and configure the device agent
  hosts: "{{ device_agent_hosts | default('all') }}"
  become: true
  gather_facts: false
  serial: "{{ device_agent_serial | default([1, 5]) }}"
  any_errors_fatal: true
  roles: [device_agent]
