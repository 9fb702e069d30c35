// The table widget: it sorts, searches and pages each table, and opens a record's values.
// A table's rows are in its body, or in the element that its data-source attribute names.
// The block makes it safe to run more than once.
{
  const PAGE_SIZE = 200;
  const collator = new Intl.Collator("en", { numeric: true });
  const createElement = (tag, properties, ...children) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  };
  const createSearchBox = (placeholder) =>
    createElement("input", { type: "search", placeholder, ariaLabel: placeholder });

  // The element's text is JSON Lines, in zlib and base64.
  const readEmbeddedLines = async (id) => {
    const text = atob(document.getElementById(id).textContent);
    const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    return (await new Response(stream).text()).split("\n").slice(0, -1).map((line) => JSON.parse(line));
  };

  // Return each text as nodes, with the words between their common prefix and suffix marked.
  const markDifference = (texts) => {
    const isMasked = (text) => /^\((not shown|[\d,]+ characters?)\)$/.test(text);
    if (texts.some((text) => !text || isMasked(text))) return texts.map((text) => [text]);
    const [first, second] = texts.map((text) => text.match(/[\p{L}\p{N}]+|[^]/gu));
    const maxLength = Math.min(first.length, second.length);
    let prefixLength = 0;
    let suffixLength = 0;
    while (prefixLength < maxLength && first[prefixLength] === second[prefixLength]) prefixLength++;
    while (prefixLength + suffixLength < maxLength
      && first.at(-1 - suffixLength) === second.at(-1 - suffixLength)) suffixLength++;
    return [first, second].map((words) => [
      words.slice(0, prefixLength).join(""),
      createElement("mark", {}, words.slice(prefixLength, words.length - suffixLength).join("")),
      words.slice(words.length - suffixLength).join(""),
    ]);
  };

  const valuesTemplate = document.getElementById("values-table");
  let valuesById;
  const renderValues = async (id) => {
    valuesById ??= readEmbeddedLines("values").then((entries) => new Map(entries));
    const fields = (await valuesById).get(id);
    if (!fields) return "This report has no values for this record.";
    if (!fields.length) return "No field was recorded as different.";
    const table = valuesTemplate.content.firstChild.cloneNode(true);
    for (const [field, ...texts] of fields) {
      const cells = [[field], ...markDifference(texts)].map((nodes) => createElement("td", {}, ...nodes));
      table.tBodies[0].append(createElement("tr", {}, ...cells));
    }
    return table;
  };

  const initializeTable = async (table, sharedSearch) => {
    table.dataset.ready = "";
    const part = table.closest(".ops-part");
    const body = table.tBodies[0];
    const headers = [...table.tHead.rows[0].cells];
    const source = table.dataset.source;
    const rows = source
      ? (await readEmbeddedLines(source)).map(([id, cells]) => (
        { id, cells, texts: cells.map((cell) => cell.join(" ")) }))
      : [...body.rows].map((element) => (
        { id: element.dataset.id, element, texts: [...element.cells].map((cell) => cell.textContent) }));

    const renderCell = ([text, reference], column) => {
      const cell = createElement("td", {}, text);
      if (reference) cell.append(createElement("div", { className: "ops-token" }, reference));
      cell.dataset.label = headers[column].textContent;
      return cell;
    };
    const addToggle = (row) => {
      row.toggle = createElement("button", { className: "toggle", ariaLabel: "Values", ariaExpanded: "false" });
      row.element.cells[0].prepend(row.toggle);
      row.element.addEventListener("click", async (event) => {
        if (event.target !== row.toggle && !getSelection().isCollapsed) return; // to copy an id
        const values = await renderValues(row.id);
        row.values?.remove();
        row.values = row.values ? null : createElement("tr", { className: "values" },
          createElement("td", { colSpan: headers.length }, values));
        if (row.values) row.element.after(row.values);
        row.toggle.ariaExpanded = String(Boolean(row.values));
      });
    };
    const renderRow = (row) => {
      row.element ??= createElement("tr", {}, ...row.cells.map(renderCell));
      if (valuesTemplate && row.id && !row.toggle) addToggle(row);
      return row.values ? [row.element, row.values] : [row.element];
    };

    const count = part.querySelector(".ops-rows");
    const totalText = count?.textContent;
    const search = source ? sharedSearch : createSearchBox("Search");
    const more = createElement("button", {});
    let limit = rows.length > 25 ? Number(part.dataset.initialRows ?? 6) : rows.length;
    const update = () => {
      const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
      const matches = rows.filter((row) => words.every((word) =>
        (row.searchText ??= row.texts.join(" ").toLowerCase()).includes(word)));
      body.replaceChildren(...matches.slice(0, limit).flatMap(renderRow));
      table.hidden = !matches.length;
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
    addEventListener("beforeprint", () => showMore(Math.max(limit, source ? 5 * PAGE_SIZE : rows.length)));
    table.parentElement.after(more);
    // A report with records has one search box, which covers the rows that other tables omit.
    if (!sharedSearch) count?.after(search);

    for (const [column, header] of rows.length > 2 ? headers.entries() : []) {
      const getNumber = (row) => Number(row.texts[column].replaceAll(",", "")) || 0;
      const compare = header.classList.contains("ops-n")
        ? (a, b) => getNumber(a) - getNumber(b)
        : (a, b) => collator.compare(a.texts[column], b.texts[column]);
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
  };

  const sharedSearch = valuesTemplate && createSearchBox("Search by name, id, parent or finding");
  if (sharedSearch) document.querySelector("#records > .ops-head").append(sharedSearch);
  for (const table of document.querySelectorAll("table.ops-table:not([data-ready])")) {
    initializeTable(table, sharedSearch);
  }
}
