import { createRoot } from "react-dom/client";
import { required } from "../core/required.js";
import { App } from "./app.js";
import { go } from "./router.js";
import { session, signIn } from "./session.js";
import { errorText } from "./texts.js";
import { notify } from "./ui/actions.js";

async function takeLink(): Promise<void> {
  const code = new URLSearchParams(location.hash.slice(1)).get("link");
  if (!code) return;
  go(location.pathname + location.search, "replaceState");
  const wasSignedIn = !!session.value;
  await signIn(code).then(
    () => wasSignedIn && location.reload(),
    (error) => notify(errorText(error), "problem"),
  );
}

addEventListener("hashchange", takeLink);
await takeLink();
createRoot(required(document.getElementById("root") ?? undefined, "the page's root")).render(
  <App />,
);
