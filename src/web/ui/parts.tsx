// The pieces of which views are made.
import { type ReactNode, useEffect } from "react";
import type { Instance } from "../../gen/barista/node/v1alpha1/node_pb.js";
import type { Query } from "../queries.js";
import { errorText, stateOf } from "../texts.js";

export function Page({
  title,
  badge,
  actions,
  children,
}: {
  title: string;
  badge?: ReactNode;
  actions?: ReactNode;
  children: ReactNode;
}) {
  useEffect(() => {
    document.title = `${title} · Barista`;
  }, [title]);
  return (
    <>
      <div className="page-head">
        <h1>{title}</h1>
        {badge}
        <div className="buttons">{actions}</div>
      </div>
      {children}
    </>
  );
}

export function Card({ title, children }: { title: string; children: ReactNode }) {
  return (
    <section className="card">
      <h2>{title}</h2>
      {children}
    </section>
  );
}

export function Button({
  kind = "",
  onClick,
  children,
  label,
  disabled,
}: {
  kind?: "" | "primary" | "danger";
  onClick(): unknown;
  children: ReactNode;
  label?: string;
  disabled?: boolean;
}) {
  return (
    <button
      type="button"
      className={kind}
      aria-label={label}
      disabled={disabled}
      onClick={() => onClick()}
    >
      {children}
    </button>
  );
}

export function Problem({ error }: { error: unknown }) {
  return (
    <p className="problem" role="alert">
      {errorText(error)}
    </p>
  );
}

export function Loaded<T>({
  query: { data, error },
  children,
}: {
  query: Query<T>;
  children(data: T): ReactNode;
}) {
  if (error) return <Problem error={error} />;
  if (data !== undefined) return children(data);
  return (
    <p className="empty loading" role="status">
      Loading…
    </p>
  );
}

export function Empty({ children }: { children: ReactNode }) {
  return <div className="empty">{children}</div>;
}

export function Badge({ tone, children = tone }: { tone: string; children?: ReactNode }) {
  return <span className={`badge ${tone}`}>{children}</span>;
}

export const StateBadge = ({ instance }: { instance: Instance }) => (
  <Badge tone={stateOf(instance)} />
);

/** Each column is a heading and the way to its cell. */
export function Table<T>({
  rows,
  keyOf,
  columns,
  empty,
}: {
  rows: T[];
  keyOf(row: T): string;
  columns: Record<string, (row: T) => ReactNode>;
  empty: ReactNode;
}) {
  if (rows.length === 0) return <Empty>{empty}</Empty>;
  const entries = Object.entries(columns);
  return (
    <table>
      <thead>
        <tr>
          {entries.map(([heading]) => (
            <th key={heading} scope="col" data-column={heading}>
              <span>{heading}</span>
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {rows.map((row) => (
          <tr key={keyOf(row)}>
            {entries.map(([heading, cellOf]) => (
              <td key={heading} data-column={heading}>
                {cellOf(row)}
              </td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}

/** A fact without a value is left out. */
export function Facts({ facts }: { facts: Record<string, ReactNode> }) {
  return (
    <dl>
      {Object.entries(facts)
        .filter(([, value]) => value)
        .map(([label, value]) => (
          <div key={label}>
            <dt>{label}</dt>
            <dd>{value}</dd>
          </div>
        ))}
    </dl>
  );
}

/** `share` is from 0 to 1. */
export function Figure({
  label,
  value,
  note,
  share,
}: {
  label: string;
  value: string;
  note?: string;
  share?: number;
}) {
  return (
    <div className="card figure">
      <span>{label}</span>
      <strong>{value}</strong>
      {share !== undefined && <progress aria-label={label} value={share || 0} />}
      <small>{note}</small>
    </div>
  );
}

export function Output({ label, text }: { label: string; text: string }) {
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard must be able to scroll it
    <div className="output" role="log" aria-label={label} aria-live="off" tabIndex={0}>
      <pre>{text}</pre>
    </div>
  );
}
