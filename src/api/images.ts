export function listImages(_services: unknown) {
  return {};
}
