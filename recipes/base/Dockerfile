# E2B's default template: Python, Node.js, git, a compiler, and the account `user` with sudo.
ARG IMAGE=python:3.13-slim
FROM $IMAGE

ARG PACKAGES="build-essential ca-certificates curl git nodejs npm procps sudo unzip"
RUN <<EOF
set -e
apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $PACKAGES
rm -rf /var/lib/apt/lists/*
command -v python || ln -s "$(command -v python3)" /usr/local/bin/python
useradd --create-home --shell /bin/bash user
echo "user ALL=(ALL:ALL) NOPASSWD: ALL" >/etc/sudoers.d/user
# So that `pip install` and `npm install --global` need no sudo.
mkdir -p /usr/local/lib/node_modules
find /usr/local -type d -exec chown user {} +
EOF

ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
CMD ["sleep", "infinity"]
