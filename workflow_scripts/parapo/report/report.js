// Returns the elements that are sorted and filtered as units. An excerpt is a tbody of two rows.
const listEntries = (table) => [...(table.matches(".excerpts") ? table.tBodies : table.tBodies[0].rows)];
const collator = new Intl.Collator(undefined, { numeric: true });

function sortByColumn(heading) {
  const table = heading.closest("table");
  const columnIndex = heading.cellIndex;
  const previousOrder = heading.getAttribute("aria-sort");
  const descending = previousOrder ? previousOrder === "ascending" : columnIndex > 0;
  const sortKeys = listEntries(table).map((entry) => {
    const cell = (entry.rows ? entry.rows[0] : entry).cells[columnIndex];
    const text = (cell.firstElementChild || cell).textContent;
    return { entry, text, number: columnIndex ? parseFloat(text.replaceAll(",", "")) : NaN };
  });
  // Cells without a number come last in both directions.
  sortKeys.sort((a, b) => isNaN(a.number) - isNaN(b.number) ||
    (descending ? -1 : 1) * (isNaN(a.number) ? collator.compare(a.text, b.text) : a.number - b.number));
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  for (const { entry } of sortKeys) entry.parentElement.append(entry);
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("thead th")) sortByColumn(target.closest("th"));
  if (target.matches(".toggle")) {
    const row = target.closest("tr").nextElementSibling;
    row.hidden = !row.hidden;
    target.setAttribute("aria-expanded", !row.hidden);
  }
});

const normalizeText = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();
const searchIndex = [...document.querySelectorAll("table.searchable")]
  .flatMap(listEntries)
  .map((entry) => [entry, normalizeText(entry.textContent)]);
document.getElementById("search").addEventListener("input", ({ target }) => {
  const query = normalizeText(target.value);
  for (const [entry, text] of searchIndex) entry.hidden = !text.includes(query);
});
