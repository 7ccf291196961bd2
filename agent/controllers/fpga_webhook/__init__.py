"""Turns the FPGA functions that a pod names into the resources that nodes offer."""
