import { z } from "zod";

/** What an image says about how to run it. */
export interface ImageConfig {
  entrypoint: string[];
  cmd: string[];
  env: Record<string, string>;
  /** Empty if the image names none. */
  workdir: string;
  /** As the image gives it: a name or a number, perhaps with `:GROUP`. Empty if it names none. */
  user: string;
  /** As the image gives it. Empty if it names none, and absent if it was stored by release 0.1.0. */
  stopSignal?: string;
  /** Barista acts on none of these, and only hands them on to the images that it makes. */
  labels?: Record<string, string>;
  ports?: string[];
  volumes?: string[];
  /** What a build runs a line with. */
  shell?: string[];
  /** The instructions that a build from this image is meant to begin with. */
  onBuild?: string[];
}

export const EMPTY_CONFIG: ImageConfig = {
  entrypoint: [],
  cmd: [],
  env: {},
  workdir: "",
  user: "",
  stopSignal: "",
};

const set = z.record(z.string(), z.unknown()).nullish();
const words = z.array(z.string()).nullish();

/** The parts of an OCI image configuration that Barista reads. */
export const ociConfigSchema = z.object({
  architecture: z.string(),
  os: z.string(),
  config: z
    .object({
      Entrypoint: words,
      Cmd: words,
      Env: words,
      WorkingDir: z.string().nullish(),
      User: z.string().nullish(),
      StopSignal: z.string().nullish(),
      Labels: z.record(z.string(), z.string()).nullish(),
      ExposedPorts: set,
      Volumes: set,
      Shell: words,
      OnBuild: words,
    })
    .nullish(),
});

export function toImageConfig({ config }: z.infer<typeof ociConfigSchema>): ImageConfig {
  const variables = (config?.Env ?? []).flatMap((entry) => {
    const split = entry.indexOf("=");
    return split > 0 ? [[entry.slice(0, split), entry.slice(split + 1)]] : [];
  });
  return {
    entrypoint: config?.Entrypoint ?? [],
    cmd: config?.Cmd ?? [],
    env: Object.fromEntries(variables),
    workdir: config?.WorkingDir ?? "",
    user: config?.User ?? "",
    stopSignal: config?.StopSignal ?? "",
    labels: config?.Labels ?? undefined,
    ports: config?.ExposedPorts ? Object.keys(config.ExposedPorts) : undefined,
    volumes: config?.Volumes ? Object.keys(config.Volumes) : undefined,
    shell: config?.Shell ?? undefined,
    onBuild: config?.OnBuild ?? undefined,
  };
}

/** The reverse of `toImageConfig`. */
export function toOciConfig(config: ImageConfig): z.infer<typeof ociConfigSchema>["config"] {
  const setOf = (keys?: string[]) => keys && Object.fromEntries(keys.map((key) => [key, {}]));
  return {
    Entrypoint: config.entrypoint,
    Cmd: config.cmd,
    Env: Object.entries(config.env).map((pair) => pair.join("=")),
    WorkingDir: config.workdir,
    User: config.user,
    StopSignal: config.stopSignal,
    Labels: config.labels,
    ExposedPorts: setOf(config.ports),
    Volumes: setOf(config.volumes),
    Shell: config.shell,
    OnBuild: config.onBuild,
  };
}
