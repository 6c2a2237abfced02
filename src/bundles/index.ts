export type { BundleFile, BundleFiles } from "./bundle-file.js";
export { BundleStore, refOf } from "./bundle-store.js";
export {
  guestCommand,
  guestFiles,
  splitGuestFiles,
} from "./guest-bundle.js";
export { readGuestFolder, writeGuestFolder } from "./guest-folder.js";
