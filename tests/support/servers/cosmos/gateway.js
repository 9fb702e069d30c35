// What the real Cosmos gateway does and the stock server does not: query plans, several partition
// key ranges, splits, session tokens with replica lag, request charges and a header limit. It is
// our reading of Azure's documentation, and no evidence of how the service behaves.
//
// POST /_gateway/DATABASE turns it on for one database, and merges the body into its options.
// It returns that database's counters.

const { hash } = require("node:crypto");
const { RowIndex } = require("./row-index");
const { fail, override, readJson } = require("./stock");

const MAX_HEADER_BYTES = 16384;
const DEFAULT_OPTIONS = {
  lagMs: 3000, // how far a replica is behind, unless a session token requires more
  tokenPaddingBytes: 16000, // added to a filtered query's continuation, up to the client's limit
  requirePlanForScans: false, // makes the SDK address every range itself
  splitAfterQueries: null, // split the range that this many further range-addressed queries reach
  sessionFailures: 0, // the number of queries that get 404/1002
  maxBatchOperations: null, // a longer batch gets 408
  omitEtags: false, // from batch responses
};

const gateways = new Map();

class Gateway {
  options = { ...DEFAULT_OPTIONS };
  counters = { queryPlans: 0, splits: 0, staleReads: 0, peakUnitsPerSecond: 0, totalUnits: 0 };
  #containers = new Map();
  #charges = [];

  getContainer(name) {
    return this.#containers.getOrInsertComputed(name, () => new ContainerState(this));
  }

  /** The stock server overwrites the charge header last, so this one is set in `res.end`. */
  addCharge(res, units) {
    const now = performance.now();
    this.#charges = [...this.#charges.filter(({ time }) => time > now - 1000), { time: now, units }];
    const windowUnits = this.#charges.reduce((sum, charge) => sum + charge.units, 0);
    this.counters.peakUnitsPerSecond = Math.max(this.counters.peakUnitsPerSecond, windowUnits);
    this.counters.totalUnits += units;
    const end = res.end.bind(res);
    res.end = (text) => {
      res.setHeader("x-ms-request-charge", units.toFixed(2));
      return end(text);
    };
  }
}

class ContainerState {
  ranges = [["", "55"], ["55", "AA"], ["AA", "FF"]].map(([minInclusive, maxExclusive], index) => ({
    id: String(index),
    minInclusive,
    maxExclusive,
    parents: [],
  }));
  version = 1;
  #gateway;
  #lsn = 1;
  #history = []; // { time, lsn, partition, rid, previousRow }

  constructor(gateway) {
    this.#gateway = gateway;
  }

  getRange(partition) {
    const key = computeEffectiveKey(partition);
    return this.ranges.find((range) => range.minInclusive <= key && key < range.maxExclusive);
  }

  splitRange(range) {
    const bounds = [range.minInclusive || "00", range.maxExclusive].map((key) => parseInt(key, 16));
    const middle = ((bounds[0] + bounds[1]) >> 1).toString(16).toUpperCase().padStart(2, "0");
    const nextId = Math.max(...this.ranges.map(({ id }) => Number(id))) + 1;
    const parents = [...range.parents, range.id];
    this.ranges.splice(
      this.ranges.indexOf(range),
      1,
      { ...range, id: String(nextId), maxExclusive: middle, parents },
      { ...range, id: String(nextId + 1), minInclusive: middle, parents },
    );
    this.version += 1;
    this.#gateway.counters.splits += 1;
  }

  /** Record a committed batch's `changes` ({ rid, previousRow }), and return its session token. */
  recordCommit(partition, changes) {
    const [time, lsn] = [performance.now(), ++this.#lsn];
    this.#history = this.#history.filter((entry) => entry.time > time - this.#gateway.options.lagMs);
    this.#history.push(...changes.map((change) => ({ ...change, time, lsn, partition })));
    return `${this.getRange(partition).id}:-1#${lsn}`;
  }

  /** The rows of `range` on the oldest replica that satisfies `sessionHeader`, and its token. */
  openReplica(documents, range, sessionHeader = "") {
    const tokens = sessionHeader.split(",").map((token) => token.split(/[:#]/));
    const applicable = tokens.filter(([id]) => id === range.id || range.parents.includes(id));
    const minLsn = Math.max(0, ...applicable.map((token) => Number(token[2])));
    const replicatedUntil = performance.now() - this.#gateway.options.lagMs;
    const unreplicated = this.#history.filter(
      ({ time, lsn, partition }) =>
        time > replicatedUntil && lsn > minLsn && this.getRange(partition) === range,
    );
    const previousRows = new Map(unreplicated.toReversed().map((e) => [e.rid, e.previousRow]));
    if (unreplicated.length) this.#gateway.counters.staleReads += 1;
    const index = RowIndex.of(documents);
    return {
      sessionToken: `${range.id}:-1#${unreplicated.length ? unreplicated[0].lsn - 1 : this.#lsn}`,
      getRow: (position) => {
        const rid = index.getRid(position);
        const row = previousRows.has(rid) ? previousRows.get(rid) : index.getRow(position);
        return row && this.getRange(documents._getPartition(row)) === range ? row : undefined;
      },
    };
  }
}

/** Two hex digits below "FF". It is not the service's hash, which no client here relies on. */
function computeEffectiveKey(partition) {
  const key = hash("md5", JSON.stringify(partition)).slice(0, 2).toUpperCase();
  return key === "FF" ? "FE" : key;
}

function failWithSubstatus(res, status, substatus, message) {
  res.setHeader("x-ms-substatus", substatus);
  return fail(res, status, message);
}

/** Handle a control request or oversized headers. Return whether the response has been sent. */
function interceptRequest(req, res) {
  const [, route, database] = req.url.split("/");
  if (route === "_gateway") {
    const gateway = gateways.getOrInsertComputed(database, () => new Gateway());
    readJson(req).then((options) => {
      Object.assign(gateway.options, options);
      res.end(JSON.stringify(gateway.counters));
    });
    return true;
  }
  // The stock router takes a request for a query plan to be a create.
  if (req.headers["x-ms-cosmos-is-query-plan-request"]) req.headers["x-ms-documentdb-isquery"] = "true";
  if (req.rawHeaders.join("  ").length <= MAX_HEADER_BYTES) return false;
  req.resume();
  res.writeHead(400, { "content-type": "text/html" }).end("<h2>Request headers too long</h2>");
  return true;
}

override("read-partition-key-ranges", ({ req, res, params, container, stock }) => {
  const state = gateways.get(params.dbId)?.getContainer(params.collId);
  if (!state) return stock();
  const etag = `"${state.version}"`;
  delete req.headers["a-im"]; // With it, the stock server sets a constant etag.
  res.setHeader("etag", etag);
  if (req.headers["if-none-match"] === etag) res.statusCode = 304;
  return { _rid: container.read()._rid, PartitionKeyRanges: state.ranges };
});

module.exports = { failWithSubstatus, gateways, interceptRequest };
