// A file's metadata is in its attributes named `user.e2b.KEY`, so a program in the sandbox can set it.

const PREFIX = "e2b.";

export function attributesFor(metadata: Record<string, string>): Record<string, string> {
  return Object.fromEntries(Object.entries(metadata).map(([key, value]) => [PREFIX + key, value]));
}

/** Release 0.1.0 wrote it as `user.KEY`, so any other attribute counts too. */
export function metadataIn(attributes: Record<string, string>): Record<string, string> {
  const all = Object.entries(attributes);
  const own = all.flatMap(([name, value]) =>
    name.startsWith(PREFIX) ? [[name.slice(PREFIX.length), value]] : [],
  );
  return Object.fromEntries([...all.filter(([name]) => !name.startsWith(PREFIX)), ...own]);
}
