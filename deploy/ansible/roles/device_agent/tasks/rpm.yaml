- name: Install the rpm
  ansible.builtin.dnf:
    name: /var/cache/device-agent/package.rpm
    allow_downgrade: true
    disable_gpg_check: true  # `make packages` does not sign

# rpm counts a package as installed even if its script has failed.
- name: Make sure that its release runs
  ansible.builtin.command: /usr/lib/device-agent/install
  environment:
    PREFIX: /opt/device-agent/packaged
  register: _device_agent_install
  changed_when: _device_agent_install.stdout != "unchanged"
