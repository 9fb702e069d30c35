// Keeps null, "" and an absent key apart, as three partitions. Stock takes them for one.

const { PARTITION_HEADER, internal } = require("./stock");

const Documents = internal("account/documents").default;
const ABSENT = "\u0000absent";

const stockPartition = Documents.prototype._getPartition;
Documents.prototype._getPartition = function (row) {
  const partition = stockPartition.call(this, row);
  return partition === undefined ? ABSENT : partition;
};
Documents.prototype._getId = (keyPath, id, partition) => JSON.stringify([partition, keyPath, id]);

/** A client names the partition of rows without the key as `[{}]`. */
function nameAbsentPartition(req) {
  if (req.headers[PARTITION_HEADER] === "[{}]") {
    req.headers[PARTITION_HEADER] = JSON.stringify([ABSENT]);
  }
}

module.exports = { nameAbsentPartition };
