import { Kernel } from "../../gen/barista/guest/v1alpha1/guest_pb.js";

export const isGvisor = (kernel: Kernel) => [Kernel.GVISOR, Kernel.OLD_GVISOR].includes(kernel);
export const isLinux = (kernel: Kernel) => [Kernel.OWN, Kernel.SHARED].includes(kernel);
