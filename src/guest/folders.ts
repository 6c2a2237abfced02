export function folderCalls(_instance: unknown) {
  return {};
}
