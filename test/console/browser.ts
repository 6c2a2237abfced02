// Debian's Chromium, on the console of a node.
import { join } from "node:path";
import axe from "axe-core";
import { chromium, type Page } from "playwright-core";
import { expect } from "vitest";

const DESKTOP = { width: 1280, height: 800 };
const PHONE = { width: 390, height: 800 };

export async function startBrowser() {
  const browser = await chromium.launch({ executablePath: "/usr/bin/chromium" });
  /** Errors, dialogs, breaches of the content security policy, and requests to any other origin. */
  const mishaps: string[] = [];

  /** Each page has storage of its own. */
  async function open(url: string): Promise<Page> {
    const { origin } = new URL(url);
    const page = await browser.newPage({ baseURL: origin, viewport: DESKTOP, locale: "en-GB" });
    page.setDefaultTimeout(Number(process.env.BROWSER_TIMEOUT_MS ?? 120_000));
    page.on("pageerror", (error) => mishaps.push(error.message));
    page.on("dialog", (dialog) => mishaps.push(`a dialog: ${dialog.message()}`) && dialog.accept());
    page.on(
      "console",
      (it) => /Content Security|Trusted/.test(it.text()) && mishaps.push(it.text()),
    );
    page.on("request", (it) => it.url().startsWith(`${origin}/`) || mishaps.push(it.url()));
    await page.goto(url);
    return page;
  }
  return { open, mishaps, close: () => browser.close() };
}

/** Checks the view in both themes and at a phone's width. SCREENSHOTS names a folder for pictures of it. */
export async function inspect(page: Page, name: string): Promise<void> {
  await page.locator(".loading").first().waitFor({ state: "detached" });
  if (!(await page.evaluate("!!window.axe"))) await page.evaluate(axe.source);
  const shoot = (kind: string) =>
    process.env.SCREENSHOTS &&
    page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}-${kind}.png`) });
  for (const [colorScheme, options] of [
    ["dark", { runOnly: ["color-contrast"] }],
    ["light", {}],
  ] as const) {
    await page.emulateMedia({ colorScheme });
    const { violations } = await page.evaluate(
      (it) => window.axe.run({ ...it, preload: false }),
      options,
    );
    const found = violations.map(({ id, nodes }) => `${id}: ${nodes[0].html}`);
    expect.soft(found, `${name}, ${colorScheme}`).toEqual([]);
    await shoot(colorScheme);
  }
  await page.setViewportSize(PHONE);
  expect
    .soft(await page.evaluate("document.documentElement.scrollWidth"), name)
    .toBeLessThanOrEqual(PHONE.width);
  await shoot("phone");
  await page.setViewportSize(DESKTOP);
}

export const press = (page: Page, name: string) =>
  page.getByRole("button", { name, exact: true }).first().click();

export const follow = (page: Page, name: string) =>
  page.getByRole("link", { name, exact: true }).first().click();

export const see = (page: Page, text: string | RegExp) => page.getByText(text).first().waitFor();

/** Fills in the dialog that is open, and waits until its work is done. */
export async function answer(page: Page, values: Record<string, string> = {}): Promise<void> {
  const dialog = page.getByRole("dialog");
  for (const [label, value] of Object.entries(values))
    await dialog.getByLabel(label, { exact: true }).fill(value);
  await dialog.locator("[type=submit]").click();
  await page.waitForFunction(
    () => !document.querySelector("dialog") || document.querySelector("dialog .problem"),
  );
  expect(await dialog.getByRole("alert").allTextContents()).toEqual([]);
}
