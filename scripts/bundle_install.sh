#!/bin/sh
# Installs this bundle into a directory of its own, then runs its `device-agent install` with the
# arguments given here. Earlier releases stay where they are, for a rollback.
#
#   PYTHON  the Python to use (default: the host's)
#   PREFIX  where the releases are kept (default: /opt/device-agent)
set -eu
umask 022

bundle=$(dirname "$(readlink -f "$0")")
target=${PREFIX:-/opt/device-agent}/@RELEASE@
pythons="@PYTHONS@"

fail() {
    echo "install: $1" >&2
    exit 1
}

fits() {
    "$1" -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] not in sys.argv)' $pythons \
        2>/dev/null
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then
        fits "$PYTHON" && echo "$PYTHON"
        return
    fi
    for version in 3 $pythons; do
        fits "python$version" && echo "python$version" && return
    done
}

# The list of checksums comes last, so an installation that was interrupted, or that a power cut
# has damaged, is begun anew. So is one whose Python has since been replaced by another version.
is_whole() {
    (cd "$target" && sha256sum --check --status .complete && bin/python -I -c 'import agent') \
        2>/dev/null
}

if ! is_whole; then
    python=$(find_python) ||
        fail "found no Python that fits ($pythons); $bundle/docs/install.md says how to add one"
    mkdir -p "$target" && [ -w "$target" ] || fail "run this with sudo"
    echo "unpack the agent into $target"
    rm -f "$target/.complete" && sync -f "$target"
    "$python" -m venv --clear --without-pip "$target"
    PIP_CONFIG_FILE=/dev/null "$target/bin/python" -I "$bundle/pip.whl/pip" --isolated install \
        --quiet --disable-pip-version-check --no-cache-dir --no-warn-script-location \
        --no-index --find-links "$bundle/wheels" --no-deps --require-hashes \
        --requirement "$bundle/requirements.txt" ||
        fail "the wheels did not install; check that the bundle is whole, and for $(uname -m)"
    sums=$(cd "$target" && find . -type f ! -name '*.pyc' -exec sha256sum {} +)
    sync -f "$target"
    printf '%s\n' "$sums" >"$target/.complete"
    sync -f "$target"
fi
exec "$target/bin/device-agent" install "$@"
