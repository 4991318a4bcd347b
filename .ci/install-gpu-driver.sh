#!/usr/bin/env bash
# Unpacks Intel's GPU driver and compiler into .tools/gpu-driver, and leaves the system as it is.
# Debian 12's own are older than Battlemage, so these are Debian 14's, with the libc that they need.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$PWD/.tools/gpu-driver
[ ! -d "$target" ] || exit 0

apt-get install -y -qq --no-install-recommends debian-archive-keyring
mkdir -p .tools
work=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists,archives}/partial "$work/root"
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror forky main" \
  >"$work/sources.list"

apt_aside() {
  apt-get -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=/dev/null \
    -o Dir::State::Lists="$work/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$work" \
    -o APT::Sandbox::User="$(id -un)" "$@"
}
apt_aside update
apt_aside install -y --download-only --no-install-recommends \
  libze-intel-gpu1 libze1 libze-dev intel-ocloc libigc2 libigdfcl2
for package in "$work"/archives/*.deb; do
  dpkg-deb --extract "$package" "$work/root"
done
mv "$work/root" "$target"
