"""The commands of `device-agent`, one module each: parse, call, print."""
