"""Intel FPGA cards."""
