"""All talk with kubelet."""
