import { join } from "node:path";
import pLimit from "p-limit";
import { GUEST_BUNDLE_DIR } from "../../core/guest-layout.js";
import { required } from "../../core/required.js";
import type { BootInputs } from "../boot-inputs.js";
import { inScratch, writeTar } from "../scratch.js";
import { change } from "./docker.js";
import type { Inventory } from "./inventory.js";

/**
 * The engine's copies of the node's images and bundles. They are copied and not mounted, because an
 * engine in a VM does not see the node's data directory.
 */
export class EngineCache {
  readonly #inTurn = pLimit(1);

  constructor(
    private readonly options: BootInputs & { scratchDir: string },
    private readonly inventory: Inventory,
  ) {}

  /** Returns the engine's name for an image of the node's store. */
  image(digest: string, signal: AbortSignal): Promise<string> {
    return this.#inTurn(async () => {
      const name = this.inventory.imageName(digest);
      if ((await this.inventory.images()).includes(name)) return name;
      const { rootfs } = required(await this.options.images.get(digest), "the instance's image");
      await inScratch(this.options.scratchDir, async (dir) => {
        const archive = join(dir, "image.tar");
        await writeTar(rootfs, archive, signal);
        await change(["import", `--change=LABEL ${this.inventory.label}`, archive, name], signal);
      });
      return name;
    });
  }

  /**
   * Returns the name of a volume that holds the guest's half of a bundle. Only a container can fill
   * one, so any image will do. The volume is complete once that container is gone.
   */
  bundle(bundleRef: string, image: string): Promise<string> {
    return this.#inTurn(async () => {
      const { inventory } = this;
      const volume = inventory.volumeName(bundleRef);
      const helper = `${volume}-filling`;
      if (!(await inventory.containers()).some(({ name }) => name === helper)) {
        if ((await inventory.volumes()).includes(volume)) return volume;
        const mount = `src=${volume},dst=${GUEST_BUNDLE_DIR},volume-nocopy,volume-label=${inventory.label}`;
        const flags = [`--name=${helper}`, `--mount=${mount}`, "--pull=never"];
        await change(["create", ...flags, image, "never-started"]);
      }
      const files = join(this.options.bundles.path(bundleRef), "guest");
      await change(["cp", `${files}/.`, `${helper}:${GUEST_BUNDLE_DIR}`]);
      await change(["rm", helper]);
      return volume;
    });
  }

  /** Removes the copies that no container uses. Docker refuses to remove the others. */
  removeUnused(): Promise<void> {
    return this.#inTurn(async () => {
      const { inventory } = this;
      const removeAll = async (command: string[], names: string[]) => {
        if (names.length > 0) await change([...command, ...names]).catch(() => {});
      };
      const images = await inventory.images();
      await removeAll(["volume", "rm"], await inventory.volumes());
      await removeAll(
        ["rmi"],
        images.filter((name) => name.startsWith(inventory.imageName(""))),
      );
    });
  }
}
