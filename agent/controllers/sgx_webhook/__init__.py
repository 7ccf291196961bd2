"""Intel's SGX pod webhook: gives a pod that asks for enclave memory all else that it needs."""
