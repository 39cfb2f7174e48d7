"use strict";
const all = (selector) => [...document.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const rows = all("#kernels tbody tr"); // In order of running.
const headings = all("#kernels th");

function choose(number) {
  const row = rows[number];
  if (!row) return;
  const name = row.dataset.name;
  for (const mark of all("[data-kernel]")) mark.classList.toggle("chosen", mark.dataset.kernel === row.dataset.kernel);
  for (const source of all("#sources pre")) source.hidden = source.dataset.name !== name;
  const sharers = rows.filter((other) => other.dataset.name === name).length;
  byId("chosen").textContent = `#${number} ${name}`;
  byId("shared").textContent = sharers > 1 ? `${sharers} kernels share this code.` : "";
  byId("origins").replaceChildren(...[...row.lastElementChild.children].map((origin) => origin.cloneNode(true)));
  const box = row.closest(".scroll");
  if (row.offsetTop < box.scrollTop + row.offsetHeight || row.offsetTop > box.scrollTop + box.clientHeight - row.offsetHeight)
    box.scrollTop = row.offsetTop - box.clientHeight / 2;
}

function sortBy(column, descending) {
  const compare = ({ cells: left }, { cells: right }) =>
    "key" in left[column].dataset
      ? left[column].dataset.key - right[column].dataset.key
      : left[column].textContent.localeCompare(right[column].textContent, "en", { numeric: true });
  const body = document.querySelector("#kernels tbody");
  for (const row of [...rows].sort((a, b) => (descending ? compare(b, a) : compare(a, b)))) body.append(row);
  for (const heading of headings) heading.removeAttribute("aria-sort");
  headings[column].setAttribute("aria-sort", descending ? "descending" : "ascending");
}

function chooseFromAddress() {
  const match = /^#kernel-(\d+)$/.exec(location.hash);
  if (match) choose(Number(match[1]));
}

function chooseTarget(event) {
  const mark = event.target.closest("[data-kernel]");
  if (!mark) return;
  choose(Number(mark.dataset.kernel));
  location.hash = `kernel-${mark.dataset.kernel}`;
}

headings.forEach((heading, column) =>
  heading.addEventListener("click", () => {
    const order = heading.getAttribute("aria-sort");
    sortBy(column, order ? order === "ascending" : column > 0 && heading.classList.contains("number"));
  }),
);
byId("filter").addEventListener("input", ({ target }) => {
  for (const row of rows)
    row.hidden = !`${row.dataset.name} ${row.lastElementChild.textContent}`.toLowerCase().includes(target.value.toLowerCase());
});
document.addEventListener("click", chooseTarget);
document.addEventListener("keydown", (event) => event.key === "Enter" && chooseTarget(event));
window.addEventListener("hashchange", chooseFromAddress);

sortBy(2, true);
choose(Number(document.querySelector("#kernels tbody tr")?.dataset.kernel));
chooseFromAddress();
