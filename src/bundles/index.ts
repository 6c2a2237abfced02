export type { BundleFile, BundleFiles } from "./bundle-file.js";
export { BundleStore } from "./bundle-store.js";
export { type GuestCommand, guestCommand, guestFiles } from "./guest-bundle.js";
