// Shows the view that the address names, and keeps it up to date.
// A view has `load(place)`, which asks the API, and `title` and `render`, which get that result and the place.

import { Refusal, get, now, signIn } from "./api.js";
import { h, patch } from "./dom.js";
import { drawFrame } from "./frame.js";
import { repeat } from "./live.js";
import { empty, prose } from "./parts.js";
import { here } from "./place.js";
import { session } from "./session.js";
import { toast } from "./dialog.js";
import * as job from "./views/job.js";
import * as jobs from "./views/jobs.js";
import * as node from "./views/node.js";
import * as overview from "./views/overview.js";
import * as timeline from "./views/timeline.js";
import * as usage from "./views/usage.js";

const VIEWS = { "": overview, jobs, "jobs/": job, "nodes/": node, timeline, usage };
const REST_MS = 2000;
const main = document.getElementById("view");
let stop = () => {};
let shownPath = null;
let heardAt = null;
let signInProblem = null;

function show(place, title, content) {
  document.title = `${title} · rota`;
  patch(main, h("", { key: place.path }, content));
  if (shownPath !== null && shownPath !== place.path) {
    scrollTo(0, 0);
    main.focus({ preventScroll: true });
  }
  shownPath = place.path;
  main.removeAttribute("aria-busy");
}

function showRefusal(place, refusal) {
  if (refusal.code === "unauthenticated") {
    session.status = null;
    const lead = signInProblem ?? (refusal.message && "This browser's sign-in has ended.");
    const text = `${lead} Run this where you use rota, and open the address that it prints.`;
    show(place, "Sign in", [h("h1.hidden", "rota"), empty("Sign in", text, "rota web")]);
  } else {
    const back = h("p.centred", h("a", { href: "#/" }, "Back to the overview"));
    show(place, "Not shown", [h("h1.hidden", "rota"), empty("Nothing to show", prose(refusal.message)), back]);
  }
}

function takeStatus(status) {
  if (session.status && session.status.version !== status.version) location.reload();
  session.status = status;
}

async function update(isWanted) {
  const place = here();
  const name = place.section + (place.id ? "/" : "");
  const view = Object.hasOwn(VIEWS, name) ? VIEWS[name] : null;
  try {
    const status = get("/status").then(takeStatus);
    if (!session.status || !view) await status;
    if (!view) throw new Refusal({ code: "not_found", message: "No view has this address." });
    const [data] = await Promise.all([view.load(place), status]);
    if (!isWanted()) return;
    heardAt = now();
    drawFrame(place);
    show(place, view.title(data, place), view.render(data, place));
    return view.REST_MS;
  } catch (error) {
    if (!(error instanceof Refusal)) {
      reportError(error);
      return drawFrame(place, { message: "The page met a fault of its own. The browser's console has it.", heardAt });
    }
    if (!isWanted()) return;
    if (error.code === "unreachable") return drawFrame(place, { message: error.message, heardAt });
    showRefusal(place, error);
    drawFrame(place);
    return error.code === "unauthenticated" || error.code === "not_found" ? false : undefined;
  }
}

async function takeCode() {
  const code = location.hash.match(/^#sign-in=(.+)/)?.[1];
  if (!code) return;
  history.replaceState(null, "", "#/");
  try {
    await signIn(code);
    session.status = signInProblem = null;
  } catch (error) {
    const isSpent = error.code === "unauthenticated";
    signInProblem = isSpent ? "That address has been used, or is too old." : error.message;
    if (localStorage.getItem("rota-token")) toast(`${signInProblem} You are signed in as before.`);
  }
}

async function start() {
  stop();
  await takeCode();
  stop();
  if (shownPath !== here().path) main.setAttribute("aria-busy", "true");
  stop = repeat(update, REST_MS);
}

// Another tab may sign in or out.
for (const event of ["hashchange", "rota-refresh", "storage"]) addEventListener(event, start);
start();
