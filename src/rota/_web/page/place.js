// Where on the page one is. All of it is in the address, so that any view can be linked to.

import { queryText } from "./api.js";

/** `#/jobs/7?attempt=2` is the section "jobs", the id "7" and that query. */
export function here() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [section, id] = path.split("/");
  const decoded = new URLSearchParams(`id=${id ?? ""}`).get("id"); // Unlike decodeURIComponent, it never throws.
  return { path, section, id: decoded, query: Object.fromEntries(new URLSearchParams(query)) };
}

export const jobId = (id, task) => (task == null ? String(id) : `${id}_${task}`);
export const toJob = (id, task) => `#/jobs/${jobId(id, task)}`;
export const toNode = (name) => `#/nodes/${encodeURIComponent(name)}`;
export const toJobs = (query) => `#/jobs${queryText(query)}`;

/** This view, with some of its query changed. */
export function toHere(changes) {
  const { path, query } = here();
  return `#/${path}${queryText({ ...query, ...changes })}`;
}

/** Draws the view again from new answers, as after an action. */
export const refresh = () => dispatchEvent(new Event("rota-refresh"));
