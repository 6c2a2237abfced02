import { createRoot } from "react-dom/client";
import { required } from "../core/required.js";
import { App } from "./app.js";
import { go } from "./router.js";
import { adopt, isAsBefore, sessionFor } from "./session.js";
import { errorText } from "./texts.js";
import { ask, notify } from "./ui/actions.js";

async function takeLink(): Promise<void> {
  const code = new URLSearchParams(location.hash.slice(1)).get("link");
  if (!code) return;
  go(location.pathname + location.search, "replaceState");
  const given = await sessionFor(code).catch((error) => notify(errorText(error), "problem"));
  if (!given) return;
  if (given.isAdmin || isAsBefore(given)) return adopt(given);
  // Any key's holder can lead a browser here with a link of their own, to be given what is typed next.
  ask({
    title: `Sign in to the project ${given.project}?`,
    text: `A link has asked to sign this browser in as “${given.name}”. Go on only if you have made that link yourself.`,
    verb: "Sign in",
    run: async () => adopt(given),
  });
}

addEventListener("hashchange", takeLink);
await takeLink();
createRoot(required(document.getElementById("root") ?? undefined, "the page's root")).render(
  <App />,
);
