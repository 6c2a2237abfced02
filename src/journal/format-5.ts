// Format 5 adds volumes, capsules, the heads that a bucket has, and the cache of builds.

export const TO_FORMAT_5 = `
CREATE TABLE volumes (
  project TEXT NOT NULL, name TEXT NOT NULL, record BLOB NOT NULL, PRIMARY KEY (project, name)) STRICT;
CREATE TABLE capsules (
  project TEXT NOT NULL, name TEXT NOT NULL, record BLOB NOT NULL, content BLOB NOT NULL,
  PRIMARY KEY (project, name)) STRICT;
CREATE TABLE heads (id TEXT PRIMARY KEY, summary BLOB NOT NULL, record BLOB NOT NULL) STRICT;
CREATE TABLE build_cache (
  project TEXT NOT NULL, key TEXT NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (project, key)) STRICT;`;
