import { normalize } from "node:path";
import { z } from "zod";
import { nameSchema, sizeSchema, tagsSchema } from "./fields.js";

export const HYPERVISORS = [
  "cloud-hypervisor",
  "firecracker",
  "qemu",
  "qemu-microvm",
  "vz",
] as const;
export type Hypervisor = (typeof HYPERVISORS)[number];

const SYSTEM_DIRS = /^\/($|(bin|boot|dev|etc|lib|lib64|proc|root|run|sbin|sys|tmp|usr|var)(\/|$))/;

const mountSchema = z.object({
  volume_id: z.string(),
  mount_path: z
    .string()
    .startsWith("/")
    .refine((path) => !SYSTEM_DIRS.test(normalize(path)), "a system folder takes no volume"),
  readonly: z.boolean().default(false),
});

export const commandSchema = z.object({
  entrypoint: z.array(z.string()).optional(),
  cmd: z.array(z.string()).optional(),
});

export const createSchema = commandSchema.extend({
  name: nameSchema,
  image: z.string(),
  size: sizeSchema.default("1GB"),
  overlay_size: sizeSchema.default("10GB"),
  vcpus: z.int().positive().default(2),
  hypervisor: z.enum(HYPERVISORS).optional(),
  env: z.record(z.string(), z.string()).default({}),
  tags: tagsSchema.default({}),
  volumes: z
    .array(mountSchema)
    .refine(
      (mounts) => new Set(mounts.map(({ mount_path }) => mount_path)).size === mounts.length,
      "two volumes have one path",
    )
    .default([]),
  // This is checked, and then has no effect.
  network: z
    .object({
      egress: z
        .object({
          enabled: z.boolean().optional(),
          enforcement: z.object({ mode: z.enum(["all", "http_https_only"]).optional() }).optional(),
        })
        .optional(),
    })
    .optional(),
});

export type CreateRequest = z.infer<typeof createSchema> & { hypervisor: Hypervisor };
