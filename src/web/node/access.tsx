// Secrets, which instances use, and keys, which clients use.
import { timestampFromMs } from "@bufbuild/protobuf/wkt";
import { useState } from "react";
import { useQuery } from "../queries.js";
import { isOwn, rpc } from "../session.js";
import { durationIn, timeText, wordsIn } from "../texts.js";
import { ask } from "../ui/actions.js";
import { Card, Loaded, Page, Table } from "../ui/parts.js";
import { Addition, Removal } from "./buttons.js";

const askForSecret = () =>
  ask({
    title: "Set a secret",
    text: "Instances get a placeholder, and nobody can read the value back. A secret of the same name is replaced.",
    fields: {
      name: { label: "Name", hint: "Such as MODEL_API_KEY.", isRequired: true },
      value: { label: "Value", type: "password", isRequired: true },
      domains: {
        label: "Hosts that may get it",
        hint: "Such as api.example.com.",
        isRequired: true,
      },
    },
    verb: "Save",
    run: ({ name, value, domains }) =>
      rpc.setSecret({ name: name.trim(), value: value.trim(), domains: wordsIn(domains) }),
  });

export function Secrets() {
  return (
    <Page title="Secrets" actions={<Addition onClick={askForSecret}>Set a secret</Addition>}>
      <Loaded query={useQuery("secrets", (call) => rpc.listSecrets({}, call))}>
        {({ secrets }) => (
          <Table
            rows={secrets}
            keyOf={(it) => `${it.project}/${it.name}`}
            empty="There are no secrets yet. An instance can use a secret without ever seeing it."
            columns={{
              Name: (it) => <code>{it.name}</code>,
              Project: (it) => it.project,
              Hosts: (it) => it.domains.join(", "),
              Changed: (it) => timeText(it.updatedAt),
              Actions: ({ name, project }) =>
                isOwn(project) && (
                  <Removal
                    what={`the secret ${name}`}
                    loss="Its value is deleted, and instances that have it can no longer use it."
                    run={() => rpc.deleteSecret({ name })}
                  />
                ),
            }}
          />
        )}
      </Loaded>
    </Page>
  );
}

export function Keys() {
  const [token, setToken] = useState("");
  const askForKey = () =>
    ask({
      title: "New key",
      text: "It is for this session's project.",
      fields: {
        name: { label: "Name", isRequired: true },
        life: { label: "Expires after", hint: "Such as 30d. Empty means never." },
        readOnly: { label: "Read-only", type: "checkbox" },
      },
      verb: "Create",
      async run({ name, life, readOnly }) {
        const seconds = durationIn(life);
        const expiresAt = seconds ? timestampFromMs(Date.now() + 1000 * seconds) : undefined;
        setToken(
          (await rpc.createKey({ key: { name: name.trim(), readOnly: !!readOnly, expiresAt } }))
            .token,
        );
      },
    });
  return (
    <Page title="Keys" actions={<Addition onClick={askForKey}>New key</Addition>}>
      {token && (
        <Card title="Copy the new key now. It is not shown again.">
          <code className="token">{token}</code>
        </Card>
      )}
      <Loaded query={useQuery("keys", (call) => rpc.listKeys({}, call))}>
        {({ keys }) => (
          <Table
            rows={keys}
            keyOf={(it) => `${it.project}/${it.name}`}
            empty="There are no keys yet. A key opens one project, without root."
            columns={{
              Name: (it) => it.name,
              Project: (it) => it.project,
              Access: (it) => (it.readOnly ? "read-only" : "full"),
              Expires: (it) => timeText(it.expiresAt) ?? "never",
              Actions: ({ name, project }) =>
                isOwn(project) && (
                  <Removal
                    verb="Revoke"
                    what={`the key ${name}`}
                    loss="It stops working at once, and its open calls end."
                    run={() => rpc.deleteKey({ name })}
                  />
                ),
            }}
          />
        )}
      </Loaded>
    </Page>
  );
}
