// Format 4 gives every row a project, and adds keys, secrets, quotas and usage.

const WITH_PROJECT = ["instances", "operations", "snapshots", "events"].map(
  (table) => `ALTER TABLE ${table} ADD COLUMN project TEXT NOT NULL DEFAULT 'default';`,
);

export const TO_FORMAT_4 = `
${WITH_PROJECT.join("\n")}
UPDATE events SET project = '' WHERE instance_id = '';

ALTER TABLE templates RENAME TO old_templates;
CREATE TABLE templates (
  project TEXT NOT NULL, name TEXT NOT NULL, snapshot_id TEXT NOT NULL, record BLOB NOT NULL,
  PRIMARY KEY (project, name)) STRICT;
INSERT INTO templates SELECT 'default', * FROM old_templates;
DROP TABLE old_templates;
CREATE INDEX templates_by_snapshot ON templates (snapshot_id);

ALTER TABLE image_names RENAME TO old_image_names;
CREATE TABLE image_names (
  project TEXT NOT NULL, name TEXT NOT NULL, source TEXT NOT NULL, digest TEXT NOT NULL,
  PRIMARY KEY (project, name)) STRICT;
INSERT INTO image_names SELECT 'default', * FROM old_image_names;
DROP TABLE old_image_names;

CREATE TABLE image_claims (
  project TEXT NOT NULL, digest TEXT NOT NULL, size_bytes INTEGER NOT NULL,
  PRIMARY KEY (project, digest)) STRICT;
CREATE TABLE secrets (
  project TEXT NOT NULL, name TEXT NOT NULL, record BLOB NOT NULL, PRIMARY KEY (project, name)) STRICT;
CREATE TABLE keys (
  project TEXT NOT NULL, name TEXT NOT NULL, hash TEXT NOT NULL UNIQUE, record BLOB NOT NULL,
  PRIMARY KEY (project, name)) STRICT;
CREATE TABLE quotas (project TEXT PRIMARY KEY, record BLOB NOT NULL) STRICT;
CREATE TABLE usage (
  instance_id TEXT NOT NULL, day INTEGER NOT NULL, project TEXT NOT NULL, labels TEXT NOT NULL,
  cpu_seconds REAL NOT NULL, memory_mib_seconds REAL NOT NULL, cpu_reading REAL NOT NULL,
  PRIMARY KEY (instance_id, day)) STRICT;
CREATE INDEX usage_by_day ON usage (day);`;
