"""What koordlet would do on this node: measure it, predict its peaks and cap its pods."""
