// Point reads, writes and batches, as the service documents them. The batch rules are our reading
// of those documents, and no evidence of how the service behaves.

const { PARTITION_HEADER, fail, internal, override, getPartition, readJson } = require("./stock");
const { gateways } = require("./gateway");
const stats = require("./stats");

const operations = internal("handler/_document-operations");
const patching = internal("handler/_patch-operations");

const MAX_BYTES = 2 * 1024 * 1024;
const MAX_OPERATIONS = 100;

const isTooLarge = (req) => Number(req.headers["content-length"]) > MAX_BYTES;
const prefersNoBody = (req) => req.headers.prefer === "return=minimal";

// Stock lower-cases a patch's condition, and runs it over the whole container.
const stockPatch = patching.patchOperation;
patching.patchOperation = (container, input) => {
  if (!/^\s*from c where /i.test(input.condition ?? "")) return stockPatch(container, input);
  const row = container.document(input.id, JSON.parse(input.partitionKey)[0]).read();
  try {
    const query = container.documents._getQuery(`SELECT * ${input.condition}`);
    if (row && !query.exec([row]).result.length) {
      return { statusCode: 412, body: { code: "PreconditionFailed", message: "condition not met" } };
    }
  } catch (error) {
    return { statusCode: 400, body: { code: "BadRequest", message: error.message } };
  }
  return stockPatch(container, { ...input, condition: undefined });
};

// Stock returns 500 for a missing row.
override("read-document", ({ req, res, params, container, stock }) => {
  const found = container.read() && container.document(params.docId, getPartition(req)).read();
  stats.addCounts(params.collId, { pointReads: 1, rowsRead: found ? 1 : 0 });
  return found ? stock() : fail(res, 404, "not found");
});

for (const kind of ["create", "upsert", "replace", "patch", "delete"]) {
  override(`${kind}-document`, async ({ req, res, params, stock }) => {
    if (isTooLarge(req)) {
      await readJson(req);
      return fail(res, 413, "too large");
    }
    const row = await stock();
    if (res.statusCode >= 300) return row;
    stats.addWrite(params.collId, res.statusCode, row);
    if (!row || !prefersNoBody(req)) return row;
    res.setHeader("etag", row._etag);
  });
}

// Stock runs create-only batches, with no limits and no rollback.
override("batch-documents", async ({ req, res, params, container }) => {
  const batch = await readJson(req);
  if (!container.read()) return fail(res, 404, "no container");
  if (batch.length > MAX_OPERATIONS) return fail(res, 400, "more than 100 operations");
  if (isTooLarge(req)) return fail(res, 413, "too large");
  stats.addCounts(params.collId, { batches: 1 });

  const gateway = gateways.get(params.dbId);
  if (batch.length > (gateway?.options.maxBatchOperations ?? Infinity)) {
    return fail(res, 408, "the batch timed out");
  }
  const { results, undo } = runAtomically(container, req, batch);
  const failed = results.findIndex((result) => result.statusCode >= 400);
  if (failed >= 0) {
    res.statusCode = 207;
    const status = (index) => (index === failed ? results[failed].statusCode : 424);
    return batch.map((_, index) => ({ statusCode: status(index), requestCharge: 0 }));
  }
  if (gateway) recordCommit({ gateway, req, res, params, results, undo });
  return results.map(({ statusCode, body }, index) => {
    if (batch[index].operationType === "Read") stats.addCounts(params.collId, { rowsRead: 1 });
    else stats.addWrite(params.collId, statusCode, body);
    const resourceBody = prefersNoBody(req) ? undefined : body;
    const eTag = gateway?.options.omitEtags ? undefined : body?._etag;
    return { statusCode, requestCharge: 1, eTag, resourceBody };
  });
});

/** Report a batch to the gateway, at 11 RU per KB replaced and half that otherwise. */
function recordCommit({ gateway, req, res, params, results, undo }) {
  let units = 0;
  const changes = undo.toReversed().map(([, previousRow], index) => {
    const { statusCode, body } = results[index];
    const row = statusCode === 204 ? previousRow : body;
    units += (statusCode === 200 ? 11 : 5.5) * Math.max(1, JSON.stringify(row).length / 1024);
    return { rid: row._rid, previousRow };
  });
  const sessionToken = gateway.getContainer(params.collId).recordCommit(getPartition(req), changes);
  res.setHeader("x-ms-session-token", sessionToken);
  gateway.addCharge(res, units);
}

/** Each operation's result, up to the first that fails. A failure undoes all before it. */
function runAtomically(container, req, batch) {
  const partition = getPartition(req);
  const undo = [];
  const results = [];
  for (const operation of batch) {
    const id = operation.id ?? operation.resourceBody.id;
    undo.unshift([id, container.document(id, partition).read()]);
    results.push(runOperation(container, req, operation));
    if (results.at(-1).statusCode >= 400) {
      for (const [id, before] of undo) restoreRow(container, id, partition, before);
      break;
    }
  }
  return { results, undo };
}

function runOperation(container, req, operation) {
  const kind = operation.operationType.toLowerCase();
  const { resourceBody } = operation;
  const input = { ...operation, partitionKey: req.headers[PARTITION_HEADER] };
  if (kind === "patch") return patching.patchOperation(container, { ...input, ...resourceBody });
  if (resourceBody && container.documents._getPartition(resourceBody) !== getPartition(req)) {
    return { statusCode: 400 };
  }
  return operations[`${kind}Operation`](container, input);
}

function restoreRow(container, id, partition, before) {
  if (container.document(id, partition).read()) container.documents.delete(id, partition);
  if (before) container.documents._set(before);
}
