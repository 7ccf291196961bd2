# The apt module reads all of apt's lists three times, even when it has nothing to do.
- name: Ask dpkg for the state of this version
  ansible.builtin.shell: |
    version=$(dpkg-deb --field /var/cache/device-agent/package.deb Version) || exit
    dpkg-query --show --showformat='${Version} ${db:Status-Status}' kube-device-agent |
      awk -v version="$version" '$1 == version { print $2 }'
  register: _device_agent_dpkg
  check_mode: false
  changed_when: false

- name: Install the deb
  ansible.builtin.apt:
    deb: /var/cache/device-agent/package.deb
    allow_downgrade: true
  when: _device_agent_dpkg.stdout in ["", "config-files"]

# The module goes by the version alone, and would pass over both.
- name: Install it again after a failure, or from a new build
  ansible.builtin.command: dpkg --install /var/cache/device-agent/package.deb
  when:
    - _device_agent_dpkg.stdout not in ["", "config-files"]
    - _device_agent_dpkg.stdout != "installed" or _device_agent_copy.changed
