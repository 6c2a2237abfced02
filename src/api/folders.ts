export function folderCalls(_reach: unknown) {
  return {};
}
