// An array's progress and failures, a gang's nodes, and the list of attempts.

import { h } from "../dom.js";
import { capital, counted, duration, moment, number, size } from "../format.js";
import { badge, card, figure, muted, prose, row, table, toneOf } from "../parts.js";
import { jobId, toJob } from "../place.js";
import { causeText, isArray, nodeLinks, progress, progressText, taskCounts } from "./job-words.js";

const LISTED_ATTEMPTS = 20;

export function tasksCard(job, failures) {
  const counts = taskCounts(job).map(([state, count]) =>
    h("li", h("span.swatch", { class: state === "waiting" ? "none" : toneOf(state) }), `${number(count)} ${state}`),
  );
  const rows = failures.map((group) => failureRow(job, group));
  return card(
    "Tasks",
    muted(`${progressText(job)} ended`),
    h(".progress", progress(job)),
    h(".spread", h("ul.legend", counts), taskFinder(job)),
    failures.length > 0 && table("Failures", ["Failed", "Cause", "Which", "Where"], rows),
  );
}

function taskFinder(job) {
  function onsubmit(event) {
    event.preventDefault();
    location.hash = toJob(job.id, event.target.task.value);
  }
  const box = h("input", {
    name: "task",
    type: "number",
    min: 0,
    required: true,
    placeholder: "Task",
    "aria-label": "Task",
  });
  return h("form.finder", { onsubmit }, box, h("button.small", "Open"));
}

function failureRow(job, group) {
  const example = h("a", { href: toJob(job.id, group.example) }, `See ${jobId(job.id, group.example)}`);
  const nodes = Object.entries(group.nodes).map(([node, count]) => `${node} (${number(count)})`);
  return row(
    `${group.cause} ${group.exit_code}`,
    h("strong", counted(group.count, "task")),
    h(
      "td.wordy",
      h("strong", causeText(group)),
      h(".caption", group.message && `${capital(group.message)}. `, example),
    ),
    h("td", h(".clipped", { title: group.tasks }, group.tasks)),
    h("td.wordy.muted", "on ", nodes.join(", ")),
  );
}

export const nodesOf = (attempt) =>
  attempt.members?.length ? attempt.members.map((each) => each.node) : [attempt.node];

export function attemptsCard(job) {
  if (job.attempts.length < (isArray(job) ? 1 : 2)) return null;
  const interest = (attempt) => (attempt.ended_at === null ? 0 : attempt.state === "succeeded" ? 2 : 1);
  const shown = isArray(job) ? job.attempts.toSorted((a, b) => interest(a) - interest(b)) : job.attempts.toReversed();
  const rows = shown
    .slice(0, LISTED_ATTEMPTS)
    .map((each) =>
      row(
        `${each.task}.${each.number}`,
        isArray(job) ? h("a", { href: toJob(job.id, each.task) }, jobId(job.id, each.task)) : each.number,
        badge(each.state),
        nodeLinks(nodesOf(each), 2),
        moment(each.started_at),
        figure(duration(each.ran_s)),
        figure(size(each.peak_memory_bytes ?? each.used_memory_bytes)),
        each.state !== "succeeded" && causeText(each),
      ),
    );
  const isCut = job.attempts.length > rows.length;
  return card(
    "Attempts",
    null,
    table("Attempts", [isArray(job) ? "Task" : "Number", "State", "Node", "Started", ">Ran", ">Memory", "Cause"], rows),
    isCut && h("p.caption", prose(`There are more. \`rota show --all ${jobId(job.id, job.task)}\` lists them.`)),
  );
}
