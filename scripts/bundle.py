"""Pack the agent and its locked libraries into an archive that installs without a network."""

import argparse
import ensurepip
import hashlib
import platform
import shutil
import stat
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LOCK = ROOT / "requirements/runtime.lock"
PYTHONS = ["3.11", "3.12", "3.13"]
# Wheels for any glibc up to that of RHEL 8 and Debian 10.
MANYLINUX = ["manylinux2014", "manylinux_2_17", "manylinux_2_28"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", default=PYTHONS, help="default: %(default)s")
    parser.add_argument("--arch", default=platform.machine(), help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=ROOT / "dist", metavar="DIRECTORY")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            version = fill(Path(scratch), arguments.python, arguments.arch)
        except subprocess.CalledProcessError:
            sys.exit("pip failed, as it says above; no bundle was written")
        name = f"kube-device-agent-{version}-{arguments.arch}"
        print(pack(Path(scratch), arguments.output / f"{name}.tar.gz", name))


def fill(bundle: Path, pythons: list[str], arch: str) -> str:
    """Put everything into the directory, and return the agent's version."""
    wheels = bundle / "wheels"
    pip("wheel", "--no-build-isolation", f"--wheel-dir={wheels}", str(ROOT))
    (ours,) = wheels.iterdir()
    version = ours.name.split("-")[1]
    for python in pythons:
        target = [f"--python-version={python}", *(f"--platform={m}_{arch}" for m in MANYLINUX)]
        pip("download", *target, "--only-binary=:all:", f"--dest={wheels}", f"--requirement={LOCK}")

    requirements = f"{LOCK.read_text()}kube-device-agent=={version} --hash=sha256:{digest(ours)}\n"
    (bundle / "requirements.txt").write_text(requirements)
    # Debian's Python has no pip until a package is installed, which would take a network.
    shutil.copy(pip_wheel(), bundle / "pip.whl")
    shutil.copy(ROOT / "LICENSE", bundle)
    shutil.copytree(ROOT / "docs", bundle / "docs")
    shutil.copytree(ROOT / "deploy", bundle / "deploy")

    script = (ROOT / "scripts/bundle_install.sh").read_text()
    script = script.replace("@RELEASE@", f"{version}-{digest(bundle / 'requirements.txt')[:8]}")
    (bundle / "install").write_text(script.replace("@PYTHONS@", " ".join(pythons)))
    (bundle / "install").chmod(0o755)
    return version


def pip(command: str, *arguments: str) -> None:
    options = ["--quiet", "--disable-pip-version-check", "--no-deps"]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


def pip_wheel() -> Path:
    """The wheel from which this Python gives each venv its pip."""
    places = [Path(ensurepip.__file__).with_name("_bundled")]
    places += map(Path, filter(None, [sysconfig.get_config_var("WHEEL_PKG_DIR")]))
    return next(wheel for place in places for wheel in place.glob("pip-*.whl"))


def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def pack(directory: Path, archive: Path, name: str) -> Path:
    def as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.uname = member.gname = "root"
        member.mode = 0o755 if member.mode & stat.S_IXUSR else 0o644
        return member

    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:  # wheels are compressed already
        tar.add(directory, name, filter=as_roots)
    return archive


if __name__ == "__main__":
    main()
