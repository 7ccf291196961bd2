#!/usr/bin/env bash
# Installs what the real-node tests run. Needs root on Debian; elsewhere it says so and succeeds,
# and each test that lacks something is skipped with the reason.
#
# Servers are only unpacked, into .tools, so no service starts and none that the machine has is
# replaced. Kubernetes comes from PATH, or else from conda-forge; KUBE_VERSION insists on that.
set -euo pipefail

TOOLS=$(cd "$(dirname "$0")/.." && pwd)/.tools
DEFAULT_KUBE_VERSION=1.34
KUBE_PROGRAMS=(kubelet kubectl kube-apiserver kube-scheduler kube-controller-manager)
SYSTEM_PACKAGES=(gcc libc6-dev git iproute2 libseccomp2 lvm2 mount openssl systemd util-linux)
SYSTEM_PACKAGES+=(e2fsprogs xfsprogs)
SYSTEM_PACKAGES+=(ansible-core python3 python3-apt python3-venv rpm)
APT=(apt-get -qq -o DPkg::Lock::Timeout=300 -o APT::Sandbox::User=root)

update_lists_once() {
  [[ -e $scratch/updated ]] || "${APT[@]}" update
  touch "$scratch/updated"
}

install_system_packages() {
  local package absent=()
  for package in "${SYSTEM_PACKAGES[@]}"; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      absent+=("$package")
  done
  ((${#absent[@]})) || return 0
  echo "Installing ${absent[*]}"
  update_lists_once
  # lvm2's installer runs LVM commands. This filter leaves them no disk to look at.
  echo 'devices { global_filter = ["r|.*|"] }' >"$scratch/lvm.conf"
  LVM_SYSTEM_DIR=$scratch DEBIAN_FRONTEND=noninteractive \
    "${APT[@]}" install -y --no-install-recommends "${absent[@]}" >/dev/null
}

# unpack PACKAGE...: fetch packages with the options in APT, and unpack them under .tools/debian.
unpack() (
  echo "Unpacking $*"
  cd "$(mktemp -d -p "$scratch")"
  "${APT[@]}" download "$@"
  for archive in *.deb; do dpkg -x "$archive" "$TOOLS/debian"; done
)

link_unpacked() {
  local program path
  for program; do
    path=$(find "$TOOLS/debian" -name etc -prune -o -type f -executable -name "$program" -print -quit)
    ln -sfr "${path:?no Debian package brought $program}" "$TOOLS/bin/$program"
  done
}

install_servers() {
  [[ ! -x $TOOLS/bin/promtool ]] || return 0
  local packages=(busybox-static containernetworking-plugins etcd-server prometheus runc)
  update_lists_once
  # A package of its own from Debian 13 on.
  [[ -z $(apt-cache madison promtool) ]] || packages+=(promtool)
  unpack "${packages[@]}"
  link_unpacked busybox ptp host-local loopback etcd runc prometheus promtool
}

# CDI needs containerd 1.7. Debian 12 has 1.6, but runs the build from Debian 13.
install_containerd() (
  [[ ! -x $TOOLS/bin/containerd ]] || return 0
  update_lists_once
  offered=$(apt-cache policy containerd | awk '/Candidate:/ {print $2}')
  if dpkg --compare-versions "$offered" lt 1.7; then
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    keys=/usr/share/keyrings/debian-archive-keyring.gpg
    mkdir -p "$scratch/apt/lists/partial"
    echo "deb [signed-by=$keys] $mirror trixie main" >"$scratch/apt/sources.list"
    # Lists of its own, so that the machine's apt never learns of that release.
    APT+=(-o "Dir::Etc::SourceList=$scratch/apt/sources.list" -o Dir::Etc::SourceParts=/dev/null
      -o "Dir::State::Lists=$scratch/apt/lists" -o "Dir::Cache=$scratch/apt")
    "${APT[@]}" update
  fi
  unpack containerd
  link_unpacked ctr containerd-shim-runc-v2 containerd
)

install_kubernetes() {
  local version=${KUBE_VERSION:-$DEFAULT_KUBE_VERSION} program path
  local prefix=$TOOLS/kubernetes-$version search=$PATH
  if [[ -n ${KUBE_VERSION:-} ]] || ! type "${KUBE_PROGRAMS[@]}" &>/dev/null; then
    search=$prefix/bin
    if [[ ! -x $prefix/bin/kubelet ]]; then
      if ! command -v micromamba >/dev/null; then
        echo "No Kubernetes: put ${KUBE_PROGRAMS[*]} on PATH, or micromamba to fetch them."
        [[ -z ${KUBE_VERSION:-} ]]
        return
      fi
      echo "Installing Kubernetes $version"
      micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge \
        kubernetes-{server,node,client}="$version"
    fi
  fi
  for program in "${KUBE_PROGRAMS[@]}"; do
    path=$(PATH=$search command -v "$program")
    [[ $path == "$TOOLS/bin/$program" ]] || ln -sf "$path" "$TOOLS/bin/$program"
  done
  "$TOOLS/bin/kubelet" --version
}

if ((EUID != 0)) || [[ ! -e /etc/debian_version ]]; then
  echo "Not root on Debian, so nothing is installed. Tests that lack something will be skipped."
  exit 0
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$TOOLS/bin"
install_system_packages
install_servers
install_containerd
install_kubernetes
