import type { Connection } from "./connection.js";

/** Small enough that a page of large specs still fits in one reply. */
const PAGE_SIZE = 100;

export interface PageRequest {
  pageSize: number;
  pageToken: string;
}

/** Fetches every page of a list. A node that does not page answers the first call in full. */
export async function allPages<Page extends { nextPageToken: string }>(
  connection: Connection,
  fetchPage: (request: PageRequest) => Promise<Page>,
): Promise<Page[]> {
  const pages: Page[] = [];
  let pageToken = "";
  do {
    const page = await connection.call(fetchPage({ pageSize: PAGE_SIZE, pageToken }));
    pages.push(page);
    pageToken = page.nextPageToken;
  } while (pageToken);
  return pages;
}
