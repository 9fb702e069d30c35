// Numbers a container's rows in creation order, and finds their positions by a field's value.

const { internal } = require("./stock");

const Documents = internal("account/documents").default;

/** Entries are never removed, so a position is only a candidate: its row may have changed or gone. */
class RowIndex {
  #documents;
  #rids = [];
  #positionsByRid = new Map();
  #fields = new Map(); // field -> value -> ascending positions; built on first use

  all = [];

  constructor(documents) {
    this.#documents = documents;
  }

  static of(documents) {
    return (documents.rowIndex ??= new RowIndex(documents));
  }

  addRow(row) {
    if (!this.#positionsByRid.has(row._rid)) {
      this.#positionsByRid.set(row._rid, this.#rids.length);
      this.all.push(this.#rids.length);
      this.#rids.push(row._rid);
    }
    const position = this.#positionsByRid.get(row._rid);
    for (const [field, index] of this.#fields) insertPosition(index, row[field], position);
  }

  getRid(position) {
    return this.#rids[position];
  }

  getRow(position) {
    return this.#documents._data.get(this.#rids[position])?.read();
  }

  /** One ascending list of positions for each value. */
  findPositions(field, values) {
    if (!this.#fields.has(field)) {
      const index = new Map();
      for (const position of this.all) insertPosition(index, this.getRow(position)?.[field], position);
      this.#fields.set(field, index);
    }
    return values.map((value) => this.#fields.get(field).get(value) ?? []);
  }
}

function insertPosition(index, value, position) {
  if (value === undefined) return;
  if (!index.has(value)) index.set(value, []);
  const positions = index.get(value);
  const offset = findLowerBound(positions, position);
  if (positions[offset] !== position) positions.splice(offset, 0, position);
}

function findLowerBound(ascending, target) {
  let [low, high] = [0, ascending.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (ascending[middle] < target) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** The lowest `count` positions, at or after `from`, in any of the ascending lists. */
function getNextPositions(lists, from, count) {
  const heads = lists.flatMap((list) => {
    const start = findLowerBound(list, from);
    return list.slice(start, start + count);
  });
  if (lists.length === 1) return heads;
  return [...new Set(heads)].sort((a, b) => a - b).slice(0, count);
}

// Every write, and every rollback, stores its row through this one method.
const stockSet = Documents.prototype._set;
Documents.prototype._set = function (row) {
  RowIndex.of(this).addRow(row);
  return stockSet.call(this, row);
};

module.exports = { RowIndex, getNextPositions };
