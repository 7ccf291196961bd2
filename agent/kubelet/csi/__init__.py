"""The CSI front end: kubelet's calls about volumes."""
