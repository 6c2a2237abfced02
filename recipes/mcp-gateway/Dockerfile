# The template for the `mcp` option of E2B's SDKs: one HTTP endpoint for the tools of several MCP servers.
ARG IMAGE=base
FROM $IMAGE

ARG PIP_INDEX_URL PIP_TRUSTED_HOST PIP_NO_COMPILE
COPY requirements.txt /opt/mcp-gateway/
# A folder of its own, so that a server may install another version of the package.
RUN pip install --no-cache-dir --target /opt/mcp-gateway/packages -r /opt/mcp-gateway/requirements.txt
COPY --chmod=755 mcp-gateway.py /usr/local/bin/mcp-gateway
COPY servers.json /etc/mcp-gateway/
