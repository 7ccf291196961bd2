# The new files are tried in a copy of the directory, so that they meet the node's other drop-ins.
- name: Check the new configuration
  check_mode: false
  diff: false
  block:
    - name: Make a directory for the trial
      ansible.builtin.tempfile:
        state: directory
      register: _device_agent_trial
      changed_when: false

    - name: Copy the node's files there
      ansible.builtin.shell:
        cmd: |
          set -e
          touch config.yaml
          for name in config.yaml config.d; do
            [ ! -e /etc/device-agent/$name ] || cp -RL /etc/device-agent/$name .
          done
        chdir: "{{ _device_agent_trial.path }}"
      changed_when: false

    - name: Write the new files there
      ansible.builtin.import_tasks: write.yaml
      vars:
        directory: "{{ _device_agent_trial.path }}"
      changed_when: false

    - name: Have the agent read them, and say what a reload would do
      ansible.builtin.command:
        argv: ["{{ _device_agent }}", config, --diff, "--config={{ _device_agent_trial.path }}/config.yaml"]
      register: _device_agent_preview
      changed_when: false
      # 1: the files are good, but a stopped agent has nothing to compare them with.
      failed_when: _device_agent_preview.rc not in [0, 1]

  always:
    - name: Remove the trial
      ansible.builtin.file:
        path: "{{ _device_agent_trial.path }}"
        state: absent
      changed_when: false
      when: _device_agent_trial.path is defined

- name: Show what a reload would do
  ansible.builtin.debug:
    msg: "{{ _device_agent_preview.stdout_lines }}"
  when: _device_agent_preview.stdout not in ["", "unchanged"]

- name: Replace the configuration
  ansible.builtin.include_tasks: write.yaml
  vars:
    directory: /etc/device-agent

- name: Ask whether the agent has refused a file
  ansible.builtin.command: "{{ _device_agent }} status --output json"
  register: _device_agent_state
  check_mode: false
  changed_when: false
  when: _device_agent_preview.stdout == "unchanged"

# By what the agent runs on, not by what this run wrote: an earlier run may have been interrupted.
- name: Reload the agent, or start a stopped one
  ansible.builtin.systemd:
    name: device-agent
    state: reloaded
  when: _device_agent_state is skipped or (_device_agent_state.stdout | from_json).configError != ""

- name: Wait until the agent runs on it
  ansible.builtin.command: "{{ _device_agent }} config --diff"
  register: _device_agent_applied
  changed_when: false
  retries: "{{ (device_agent_ready_seconds | int) // 2 }}"
  delay: 2
  until: _device_agent_applied.stdout == "unchanged"
  when: _device_agent_preview.stdout != "unchanged" and not ansible_check_mode
