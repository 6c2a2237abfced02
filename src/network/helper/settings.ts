/** The helper's name in a list of processes. */
export const HELPER_NAME = "barista-net";

export interface HelperSettings {
  table: string;
  linkPrefix: string;
  cidr: string;
  gateway: string;
  /** If there are none, the host's own are used. */
  resolvers: string[];
}
