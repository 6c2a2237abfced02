import { run } from "./programs.js";

export interface SharedLibraries {
  /** The dynamic loader that the program names. */
  loader: string;
  libraries: string[];
}

/** What a trusted, dynamically linked program of this host needs in order to run elsewhere. */
export async function sharedLibrariesOf(program: string): Promise<SharedLibraries> {
  const listing = await run("ldd", [program]);
  const loader = /^\s*(\/\S+) (?:=>.*)?\(0x/m.exec(listing)?.[1];
  if (!loader) throw new Error(`ldd names no loader for ${program}:\n${listing}`);
  const libraries = [...listing.matchAll(/^\s*[^/\s]\S* => (\/.+) \(0x/gm)].flatMap(
    (match) => match[1] ?? [],
  );
  return { loader, libraries };
}
