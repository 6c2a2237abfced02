// The frame around every view.
import { type ComponentType, type SubmitEvent, useEffect, useState } from "react";
import { InstancePage } from "./instances/instance.js";
import { InstanceList } from "./instances/list.js";
import { isConnected, useLiveInstances } from "./live.js";
import { Keys, Secrets } from "./node/access.js";
import { Health } from "./node/health.js";
import { Images } from "./node/images.js";
import { Templates, Volumes } from "./node/storage.js";
import { Usage } from "./node/usage.js";
import { Link, useAddress } from "./router.js";
import { adopt, session, sessionFor, signOut } from "./session.js";
import { useStore } from "./store.js";
import { Input, Overlays } from "./ui/actions.js";
import { Button, Empty, Page, Problem } from "./ui/parts.js";

const SECTIONS: { path: string; title: string; View: ComponentType; isForAdmins?: boolean }[] = [
  { path: "", title: "Instances", View: InstanceList },
  { path: "templates", title: "Templates", View: Templates },
  { path: "images", title: "Images", View: Images },
  { path: "volumes", title: "Volumes", View: Volumes },
  { path: "secrets", title: "Secrets", View: Secrets },
  { path: "keys", title: "Keys", View: Keys, isForAdmins: true },
  { path: "usage", title: "Usage", View: Usage },
  { path: "node", title: "Node", View: Health },
];

export function App() {
  return (
    <>
      {useStore(session) ? <Frame /> : <SignIn />}
      <Overlays />
    </>
  );
}

function Frame() {
  useLiveInstances();
  const { project, isAdmin, readOnly } = useStore(session) ?? {};
  const [, first = "", id, tab = ""] = useAddress().pathname.split("/");
  const isInstance = first === "instances" && id;
  const current = SECTIONS.find(({ path }) => path === (first === "instances" ? "" : first));
  const View = current?.View ?? NotFound;
  return (
    <div className="frame">
      <header>
        <a className="skip" href="#view">
          Skip to the content
        </a>
        <Brand />
        <nav aria-label="Sections">
          {SECTIONS.filter((it) => isAdmin || !it.isForAdmins).map((it) => (
            <Link key={it.path} href={`/${it.path}`} aria-current={it === current && "page"}>
              {it.title}
            </Link>
          ))}
        </nav>
        <div className="account">
          <p>
            <strong>{project}</strong>
            <small>{isAdmin ? "Administrator" : readOnly ? "Read-only key" : "Key"}</small>
          </p>
          <div className="buttons">
            <ThemeSwitch />
            <Button onClick={signOut}>Sign out</Button>
          </div>
        </div>
      </header>
      <main id="view">
        {!useStore(isConnected) && (
          <p className="banner" role="alert">
            The connection to the node is lost, so this may be out of date. If the node has
            restarted, run <code>barista console</code> again.
          </p>
        )}
        {isInstance ? <InstancePage key={id} id={id} tab={tab} /> : <View />}
      </main>
    </div>
  );
}

function Brand() {
  return (
    <div className="brand">
      <img src="/icon.svg" alt="" width="28" height="28" />
      Barista
    </div>
  );
}

/** The system's theme holds until another is chosen. */
function ThemeSwitch() {
  const [theme, setTheme] = useState(localStorage.getItem("theme"));
  useEffect(() => {
    document.documentElement.style.colorScheme = theme ?? "";
    if (theme) localStorage.setItem("theme", theme);
  }, [theme]);
  const isDark = () =>
    theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  return <Button onClick={() => setTheme(isDark() ? "light" : "dark")}>Theme</Button>;
}

function NotFound() {
  return (
    <Page title="Not found">
      <Empty>
        There is no such page. <Link href="/">Go to the instances.</Link>
      </Empty>
    </Page>
  );
}

function SignIn() {
  const [error, setError] = useState<unknown>();
  function submit(event: SubmitEvent<HTMLFormElement>): void {
    event.preventDefault();
    sessionFor(String(new FormData(event.currentTarget).get("secret"))).then(adopt, setError);
  }
  return (
    <main className="sign-in">
      <form className="card" onSubmit={submit}>
        <Brand />
        <h1>Sign in</h1>
        <p>
          Run <code>barista console</code> and open its link, or give a key.
        </p>
        <Input name="secret" label="Key" type="password" isRequired />
        {!!error && <Problem error={error} />}
        <button type="submit" className="primary">
          Sign in
        </button>
      </form>
    </main>
  );
}
