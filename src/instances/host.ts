/** The facts about this host that decide what may run on it. */
export interface Host {
  arch: string;
  cpuClass: string;
  /** The instruction sets that the class stands for, with spaces between them. */
  cpuFeatures: string;
  cpus: number;
  /** The memory that the node may give out, before overcommit. */
  memMib: number;
  /** Whether little memory is available now, whatever has been promised. */
  isShortOfMemory(): boolean;
}
