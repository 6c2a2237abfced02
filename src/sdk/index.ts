/// <reference lib="esnext.disposable" preserve="true" />
// The whole public surface of `barista/sdk`.
export { Code } from "@connectrpc/connect";
export { BaristaError } from "../core/errors.js";
export {
  type PathChange,
  type PathEntry,
  PathType,
} from "../gen/barista/node/v1alpha1/folders_pb.js";
export type { Image, Removed, RemovedImage } from "../gen/barista/node/v1alpha1/images_pb.js";
export {
  type DiskUsage,
  EgressMode,
  type Endpoint,
  ErrorReason,
  type Event,
  EventType,
  ForkMode,
  type Instance,
  InstanceState,
  type InstanceStats,
  type Lease,
  type Lineage,
  type NodeInfo,
  type OciImageRef,
  type Operation,
  OperationState,
  PortAccess,
  type PublishedPort,
  type Snapshot,
  SnapshotKind,
  SnapshotOrigin,
  SnapshotTier,
  type StatPathResponse,
  SubstrateHealth,
  TtlAction,
} from "../gen/barista/node/v1alpha1/node_pb.js";
export type { ExitStatus, ProcessInfo } from "../gen/barista/node/v1alpha1/processes_pb.js";
export { PathChangeKind } from "../gen/barista/types/v1alpha1/types_pb.js";
export {
  Barista,
  type BaristaOptions,
  type GarbageOptions,
  type ListOptions,
  type PullOptions,
  type RunFromOptions,
  type RunOptions,
  type StatsOptions,
} from "./barista.js";
export type { CommandHandle } from "./command-handle.js";
export type { CommandLine } from "./command-line.js";
export type { TerminalSize } from "./command-stream.js";
export type { AttachOptions, DetachedOptions, SpawnOptions } from "./commands.js";
export type { CallOptions } from "./connection.js";
export type { CreateOptions } from "./create-options.js";
export type { EventOptions, EventStream } from "./events.js";
export type { ExecOptions, ExecResult } from "./exec.js";
export type { FileContent, ReadFileOptions, ReadOptions, WriteOptions } from "./files.js";
export type { ListFolderOptions, PathWatch, WatchPathOptions } from "./folders.js";
export type { ForkOptions } from "./fork.js";
export type {
  InstanceFiles,
  MkdirOptions,
  RemoveOptions,
  SymlinkOptions,
} from "./instance-files.js";
export type { InstanceHandle } from "./instance-handle.js";
export type {
  DestroyOptions,
  LogOptions,
  PauseOptions,
  ResumeOptions,
  SnapshotOptions,
  StopOptions,
  UpdateOptions,
} from "./instance-options.js";
export type { KeepAwakeOptions, LeaseHandle, LeaseOptions } from "./lease-handle.js";
export type { OperationOptions } from "./operations.js";
export type { PolicyOptions, PortChangeOptions, PortOptions } from "./policy.js";
export type { ReadyOptions } from "./readiness.js";
export type { Signal } from "./signals.js";
export type { SnapshotListOptions } from "./snapshots.js";
