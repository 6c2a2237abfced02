import { wholeBigInt, wholeNumber } from "./whole-number.js";

export interface SizeOptions {
  vcpu?: number;
  memMib?: number;
  diskMib?: number;
}

export function resourcesOf({ vcpu, memMib, diskMib }: SizeOptions) {
  return {
    vcpu: wholeNumber("vcpu", vcpu),
    memMib: wholeBigInt("memMib", memMib),
    diskMib: wholeBigInt("diskMib", diskMib),
  };
}

export const hasSizes = ({ vcpu, memMib, diskMib }: SizeOptions) => !!(vcpu || memMib || diskMib);
