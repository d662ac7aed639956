#!/usr/bin/env bash
# On Debian, unpacks its arm64 libc, conda-forge's Python and the wheels into DIR/arm64, for the gate `arm`. It installs nothing.
set -euo pipefail
mkdir -p "${1:?usage: fetch_arm.sh DIR}/arm64"
root=$(cd "$1/arm64" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
touch "$work/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "APT::Sandbox::User=$(id -un)"
  -o Debug::NoLocking=1 -o "Dir::State::Lists=$work/lists" -o "Dir::State::status=$work/status" -o "Dir::Cache=$work/cache")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends -y libstdc++6
for package in "$work"/cache/archives/*.deb; do dpkg -x "$package" "$root"; done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
# onnxruntime crashes on reading x86's /proc/cpuinfo, and qemu shows it this one instead. Features come from qemu.
mkdir -p "$root/proc"
for number in $(seq 0 $(($(nproc --all) - 1))); do
  printf 'processor\t: %s\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n' "$number"
  printf 'CPU part\t: 0xd08\nCPU revision\t: 0\n\n'
done >"$root/proc/cpuinfo"
version=$(<"$(dirname "$0")/../../.python-version")
micromamba create -q -y -p "$root/python" --platform linux-aarch64 -c conda-forge --no-pyc "python=$version"
pip install -q --no-warn-conflicts --upgrade --only-binary :all: --python-version "$version" --target "$root/wheels" \
  --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 onnxruntime tokenizers numpy pillow onnx
