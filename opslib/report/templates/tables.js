// The table widget: it sorts, searches and pages each table. Safe to run more than once.
// A table's rows are in its body, or in the JSON element that its data-source attribute names.
for (const table of document.querySelectorAll("table.ops-table:not([data-ready])")) {
  table.dataset.ready = "";
  const part = table.closest(".ops-part");
  const body = table.tBodies[0];
  const headers = [...table.tHead.rows[0].cells];
  const collator = new Intl.Collator("en", { numeric: true });
  const createElement = (tag, properties, ...children) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  };

  // Each cell is a text and a reference, as two indexes into `strings`.
  const readEmbeddedRows = ({ strings, rows }) => rows.map((indexes) => {
    const getCells = () => headers.map((_, column) =>
      [strings[indexes[2 * column]], strings[indexes[2 * column + 1]]]);
    return {
      texts: getCells().map((cell) => cell.join(" ")),
      render: () => createElement("tr", {}, ...getCells().map(([text, reference]) =>
        createElement("td", {}, `${text} `,
          createElement("div", { className: "ops-token" }, reference)))),
    };
  });
  const source = document.getElementById(table.dataset.source);
  const rows = source
    ? readEmbeddedRows(JSON.parse(source.textContent))
    : [...body.rows].map((row) => ({
      texts: [...row.cells].map((cell) => cell.textContent),
      render: () => row,
    }));

  const count = part.querySelector(".ops-rows");
  const totalText = count?.textContent;
  const search = createElement("input", {
    type: "search", placeholder: "Search", ariaLabel: "Search this table",
  });
  const more = createElement("button", {});
  const PAGE_SIZE = 200;
  let limit = rows.length > 25 ? Number(part.dataset.initialRows ?? 6) : rows.length;
  const update = () => {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = rows.filter((row) => words.every((word) =>
      (row.searchText ??= row.texts.join(" ").toLowerCase()).includes(word)));
    body.replaceChildren(...matches.slice(0, limit).map((row) => row.render()));
    const hiddenCount = matches.length - limit;
    more.hidden = hiddenCount <= 0;
    more.textContent = `Show ${Math.min(hiddenCount, PAGE_SIZE)} more rows`;
    const [matchCount, rowCount] = [matches, rows].map((list) => list.length.toLocaleString("en"));
    if (count) count.textContent = words.length ? `${matchCount} of ${rowCount} rows match` : totalText;
  };
  const showMore = (rowCount) => {
    limit = rowCount;
    update();
  };
  more.addEventListener("click", () => showMore(limit + PAGE_SIZE));
  search.addEventListener("input", () => showMore(Math.max(limit, PAGE_SIZE)));
  addEventListener("beforeprint", () => source || showMore(rows.length));
  table.parentElement.after(more);
  // A report with findings has one search box, which covers the rows that other tables omit.
  if (source || !document.querySelector("table[data-source]")) count?.after(search);

  for (const header of rows.length > 2 ? headers : []) {
    const getText = (row) => row.texts[header.cellIndex];
    const getNumber = (row) => Number(getText(row).replaceAll(",", "")) || 0;
    const compare = header.classList.contains("ops-n")
      ? (a, b) => getNumber(a) - getNumber(b)
      : (a, b) => collator.compare(getText(a), getText(b));
    header.tabIndex = 0;
    header.addEventListener("keydown", (event) => event.key === "Enter" && header.click());
    header.addEventListener("click", () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      rows.sort((a, b) => sign * compare(a, b));
      update();
    });
  }
  update();
}
