/// <reference lib="esnext.disposable" preserve="true" />
// The whole public surface of `barista/sdk`.
export { Code } from "@connectrpc/connect";
export type { CallOptions } from "../client/connection.js";
export type { OperationOptions } from "../client/operations.js";
export { BaristaError } from "../core/errors.js";
export {
  type PathChange,
  type PathEntry,
  PathType,
} from "../gen/barista/node/v1alpha1/folders_pb.js";
export type { Image, Removed, RemovedImage } from "../gen/barista/node/v1alpha1/images_pb.js";
export {
  type Destination,
  type NetworkPolicy,
  Outcome,
  type Secret,
} from "../gen/barista/node/v1alpha1/network_pb.js";
export type { Capsule } from "../gen/barista/node/v1alpha1/node_pb.js";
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
  type Member,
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
  type Template,
  TtlAction,
} from "../gen/barista/node/v1alpha1/node_pb.js";
export type { ExitStatus, ProcessInfo } from "../gen/barista/node/v1alpha1/processes_pb.js";
export {
  type CreateKeyResponse,
  Grant,
  type Key,
  type Project,
  type Quota,
  type UsageRow,
} from "../gen/barista/node/v1alpha1/projects_pb.js";
export type { Mount, Volume } from "../gen/barista/node/v1alpha1/volumes_pb.js";
export { PathChangeKind } from "../gen/barista/types/v1alpha1/types_pb.js";
export {
  Barista,
  type BaristaOptions,
  type BuildTemplateOptions,
  type DrainOptions,
  type GarbageOptions,
  type ListOptions,
  type PullOptions,
  type PushOptions,
  type RunFromOptions,
  type RunOptions,
  type SnapshotListOptions,
  type StatsOptions,
  type TemplateOptions,
} from "./barista.js";
export type { BuildEvent, BuildOptions } from "./build.js";
export type { Capsules, ExportOptions, ImportOptions } from "./capsules.js";
export type { CommandLine } from "./commands/command-line.js";
export type { ExecOptions, ExecResult } from "./commands/exec.js";
export type { CommandHandle } from "./commands/handle.js";
export type { Signal } from "./commands/signals.js";
export type { AttachOptions, DetachedOptions, SpawnOptions } from "./commands/spawn.js";
export type { TerminalSize } from "./commands/stream.js";
export type { CreateOptions } from "./create-options.js";
export type { EventOptions, EventStream } from "./events.js";
export type { FileContent, ReadFileOptions, ReadOptions, WriteOptions } from "./files/content.js";
export type { Copied } from "./files/copy.js";
export type { ListFolderOptions, PathWatch, WatchPathOptions } from "./files/folders.js";
export type {
  InstanceFiles,
  MkdirOptions,
  RemoveOptions,
  SymlinkOptions,
} from "./files/instance-files.js";
export type { ForkOptions } from "./fork.js";
export type { InstanceHandle } from "./instance-handle.js";
export type {
  DestroyOptions,
  LogOptions,
  PauseOptions,
  ReadyOptions,
  ResumeOptions,
  RollbackOptions,
  SnapshotOptions,
  StopOptions,
  UpdateOptions,
} from "./instance-options.js";
export type { KeyOptions, Keys } from "./keys.js";
export type { KeepAwakeOptions, LeaseHandle, LeaseOptions } from "./lease-handle.js";
export type { HeaderOptions, NetworkChangeOptions, NetworkOptions } from "./network.js";
export type { PolicyOptions, PortChangeOptions, PortOptions } from "./policy.js";
export type { QuotaOptions, UsageOptions } from "./projects.js";
export type { SecretOptions, Secrets } from "./secrets.js";
export type { SizeOptions } from "./sizes.js";
export type { MountOptions, VolumeOptions, Volumes } from "./volumes.js";
