// What an instance's network policy asks of the firewall and of the egress proxy.
import { create } from "@bufbuild/protobuf";
import {
  type NetworkPolicy,
  NetworkPolicySchema,
} from "../gen/barista/node/v1alpha1/network_pb.js";
import { EgressMode, type InstanceSpec } from "../gen/barista/node/v1alpha1/node_pb.js";
import { changesHeaders } from "./secret-rules.js";

/** Which of an instance's TCP goes through the proxy: all of it, or that to ports 80 and 443. */
export type Mediation = "all" | "web";

export function networkOf({ network }: InstanceSpec): NetworkPolicy {
  return network ?? create(NetworkPolicySchema);
}

/** Whether the internet is closed, but for what a rule allows. */
export function isClosed({ none, allowDomains }: NetworkPolicy): boolean {
  return none || allowDomains.length > 0;
}

export function mediationOf(spec: InstanceSpec): Mediation | undefined {
  const network = networkOf(spec);
  if (network.allowDomains.length + network.denyDomains.length > 0 || changesHeaders(network))
    return "all";
  if (!spec.egress?.mediated) return undefined;
  return spec.egress.mode === EgressMode.HTTP_HTTPS_ONLY ? "web" : "all";
}

/** Whether the instance may do less than one without a policy. */
export function isRestricted(spec: InstanceSpec): boolean {
  const { none, denyNets } = networkOf(spec);
  return none || denyNets.length > 0 || !!mediationOf(spec);
}
