import { EXISTING_STATES } from "../core/states.js";
import { requireVolume } from "../instances/admission/mounts.js";
import type { Queries } from "../journal/queries.js";
import { idOf } from "../journal/records.js";

export function listVolumes(read: Queries, name: string) {
  const volumes = name ? [requireVolume(read, name)] : read.projects.volumes();
  const byName = new Map(volumes.map((it) => [`${it.project} ${it.name}`, it]));
  for (const record of volumes.length > 0 ? read.scanInstances(EXISTING_STATES) : []) {
    const { project, spec } = record.instance;
    for (const { source } of spec.mounts)
      byName.get(`${project} ${source.value}`)?.instanceIds.push(idOf(record));
  }
  return { volumes };
}
