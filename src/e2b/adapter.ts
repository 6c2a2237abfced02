import type { NodeClient } from "../api/in-process.js";
import type { Endpoints } from "../gateway/endpoints.js";
import type { Signers } from "./signers.js";

/** All that the adapter stands on. It stores nothing of its own. */
export interface Adapter {
  node: NodeClient;
  endpoints: Endpoints;
  apiKey: string;
  signers: Signers;
}
