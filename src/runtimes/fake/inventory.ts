import { ask } from "./docker.js";

const NODE = "barista.node";
const INSTANCE = "barista.instance";
const BUNDLE = "barista.bundle";

/** In these states a container has no processes. */
const AT_REST = ["created", "exited", "dead"];

export interface Container {
  /** Empty for the helper that fills a bundle's volume. */
  instanceId: string;
  name: string;
  bundleRef: string;
  isRunning: boolean;
}

/** Names, labels and finds one node's objects in an engine that others may share. */
export class Inventory {
  readonly #prefix: string;
  readonly #mine: string;
  /** Every object of the node has this label. */
  readonly label: string;

  constructor(nodeId: string) {
    this.#prefix = `barista-${nodeId.toLowerCase()}`;
    this.label = `${NODE}=${nodeId}`;
    this.#mine = `--filter=label=${this.label}`;
  }

  containerName(instanceId: string, bundleRef: string): string {
    return `${this.#prefix}-${instanceId}-${bundleRef.slice(0, 12)}`;
  }

  containerLabels(instanceId: string, bundleRef: string): string[] {
    return [this.label, `${INSTANCE}=${instanceId}`, `${BUNDLE}=${bundleRef}`];
  }

  volumeName(bundleRef: string): string {
    return `${this.#prefix}-${bundleRef}`;
  }

  imageName(digest: string): string {
    return `${this.#prefix}/image:${digest.replace(":", "-")}`;
  }

  /** The image in which an instance's disk passes from one container to the next. */
  diskName(instanceId: string): string {
    return `${this.#prefix}/disk:${instanceId}`;
  }

  /** The newest comes first. */
  async containers(...filters: string[]): Promise<Container[]> {
    const format = `--format={{.Names}} {{.State}} {{.Label "${INSTANCE}"}} {{.Label "${BUNDLE}"}}`;
    return (await ask(["ps", "--all", this.#mine, ...filters, format])).map((line) => {
      const [name = "", state = "", instanceId = "", bundleRef = ""] = line.split(" ");
      return { name, instanceId, bundleRef, isRunning: !AT_REST.includes(state) };
    });
  }

  /** After a crash, an instance's container may be followed by the one that it replaces. */
  containersOf(instanceId: string): Promise<Container[]> {
    return this.containers(`--filter=label=${INSTANCE}=${instanceId}`);
  }

  async container(instanceId: string): Promise<Container | undefined> {
    return (await this.containersOf(instanceId))[0];
  }

  volumes(): Promise<string[]> {
    return ask(["volume", "ls", this.#mine, "--format={{.Name}}"]);
  }

  /** The names of the node's images, disks among them. */
  images(): Promise<string[]> {
    return ask(["images", this.#mine, "--format={{.Repository}}:{{.Tag}}"]);
  }

  /** The ids of the images of an instance's disk. */
  imagesOf(instanceId: string): Promise<string[]> {
    return ask(["images", "--quiet", this.#mine, `--filter=label=${INSTANCE}=${instanceId}`]);
  }

  /** The instances that have an image of their disk. */
  async disks(): Promise<string[]> {
    const prefix = this.diskName("");
    const names = (await this.images()).filter((name) => name.startsWith(prefix));
    return names.map((name) => name.slice(prefix.length));
  }
}
