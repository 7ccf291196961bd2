"""The machine that the agent runs on: files, stored state, directory watches and systemd."""
