// CSV that is safe to open in a spreadsheet: nobody's text can become a formula.

function cell(value) {
  if (typeof value !== "string") return value ?? "";
  const text = /^\s*[=+\-@]|^[\t\r]/.test(value) ? `'${value}` : value;
  return /[",;\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

export const toCsv = (rows) => rows.map((row) => `${row.map(cell).join(",")}\r\n`).join("");

export function download(name, rows) {
  // Without the mark, Excel misreads letters that are not ASCII.
  const href = URL.createObjectURL(new Blob(["\ufeff", toCsv(rows)], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}
