import type { Capabilities } from "@onkernel/hypeman/resources/capabilities";
import type { HealthCheckResponse } from "@onkernel/hypeman/resources/health";
import { HYPERVISORS, type Hypervisor } from "./create-request.js";
import { ARCH, PLATFORM } from "./pull.js";
import { notFound, type Routes, reply } from "./route.js";
import type { Host } from "./vm.js";

/** The SDK merges the type of this reply with the class that fetches it. */
type Description = Omit<Capabilities, "get">;

/** The routes with which the server describes itself. */
export function capabilityRoutes({ network, switches }: Host, available: Hypervisor[]): Routes {
  const listed = HYPERVISORS.filter((name) => name !== "vz" || available.includes(name));
  return {
    "GET /health": () => reply<HealthCheckResponse>({ status: "ok" }),
    "GET /capabilities": () => {
      const { version } = switches;
      if (version === undefined) throw notFound("route");
      return reply<Description>({
        server: { version, api_version: "0.3.0" },
        host: { os: "linux", arch: ARCH },
        default_runtime: { name: available[0] ?? HYPERVISORS[0], available: available.length > 0 },
        runtimes: listed.map((name) => ({
          name,
          available: available.includes(name),
          features: ["snapshots", "standby", "pause"],
        })),
        network: {
          model: "bridge",
          guest_to_guest: true,
          gateway: network.gateway,
          subnet: network.range.toString(),
        },
        images: { default_platform: PLATFORM, platforms: [PLATFORM] },
        features: ["instances", "images", "volumes"],
      });
    },
  };
}
