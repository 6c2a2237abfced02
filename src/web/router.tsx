// The address says all that a view shows.
import type { ComponentProps, MouseEvent } from "react";
import { Store, useStore } from "./store.js";

const address = new Store(new URL(location.href));
addEventListener("popstate", () => address.set(new URL(location.href)));

export const useAddress = () => useStore(address);

export function go(to: string, how: "pushState" | "replaceState" = "pushState"): void {
  history[how](null, "", to);
  address.set(new URL(location.href));
}

/** The present address with these parameters changed. An empty one is left out. */
export function withParameters(changes: Record<string, string>): string {
  const url = new URL(location.href);
  for (const [name, value] of Object.entries(changes)) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  return url.pathname + url.search;
}

export function Link({ href, ...rest }: ComponentProps<"a"> & { href: string }) {
  function follow(event: MouseEvent): void {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(href);
  }
  return <a href={href} onClick={follow} {...rest} />;
}
