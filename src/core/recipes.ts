/** What E2B's SDKs ask for when they are given no template. The folder recipes/ has a Dockerfile for each. */
export const RECIPES = ["base", "code-interpreter-v1", "mcp-gateway"];
