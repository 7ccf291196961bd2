#!/usr/bin/env bash
# Installs qemu, and builds the Debian 12 that tests/guest boots, in .tools/guest. Needs root on
# Debian, on x86-64.
set -euo pipefail

GUEST=$(cd "$(dirname "$0")/.." && pwd)/.tools/guest
PACKAGES=(linux-image-cloud-amd64 tiny-initramfs systemd-sysv udev dbus mount iproute2 procps)
PACKAGES+=(lvm2 e2fsprogs runc openssh-server sudo python3-venv python3-apt)
APT=(apt-get -qq -o DPkg::Lock::Timeout=300)

[[ ! -d $GUEST ]] || exit 0
"${APT[@]}" update
DEBIAN_FRONTEND=noninteractive \
  "${APT[@]}" install -y --no-install-recommends qemu-system-x86 mmdebstrap openssh-client >/dev/null

echo "Building the guest's system"
draft=$GUEST.draft
rm -rf --one-file-system "$draft"
mkdir -p "$draft/etc/lvm-without-disks"
# lvm2's installer runs LVM commands. This filter leaves them no disk to look at.
echo 'devices { global_filter = ["r|.*|"] }' >"$draft/etc/lvm-without-disks/lvm.conf"
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
LVM_SYSTEM_DIR=/etc/lvm-without-disks unshare --mount \
  mmdebstrap --quiet --variant=apt --skip=check/empty --include="${PACKAGES[*]}" \
  --aptopt="$(apt-config dump | grep '^Acquire::')" --dpkgopt=force-unsafe-io \
  --customize-hook='chroot "$1" mktirfs -o /boot/initrd -m no -M no \
    --include-modules=virtio_pci,virtio_blk "$(ls "$1/lib/modules")"' \
  bookworm "$draft" "$mirror"
mv "$draft" "$GUEST"
