// The labels given in this browser: stored locally, reconciled with the run's, and saved as CSV.
"use strict";

const NO_CLASS = -1;  // its name and its cell are the last
const data = JSON.parse(document.getElementById("data").textContent);
const getElement = (id) => document.getElementById(id);

// An entry records one input's label (null once cleared), and the context in which it was given:
//   key, inputs, classes  the input's identity, the pool's, and the class list's
//   isBlind               whether the prediction was hidden
//   revision              how many label records the run had
//   exported              the labels that went into CSV files, oldest first
//   isSaved               whether the current label is the last of those
//   importedAt            the revision of a later report that found it in the run
const labelStore = (() => {
  const IMPORTED_RETENTION_MS = 30 * 24 * 3600 * 1000;
  // One storage item an input, so that two windows never overwrite each other's labels.
  const prefix = `tipray ${data.runId} `;
  const cardsById = new Map(Object.values(data.galleries).flat().map((card) => [card.id, card]));
  const historyStart = data.revision - data.history.length;
  const changesByKey = Map.groupBy(
    data.history.flatMap(({ keys, labels }, offset) =>
      keys.map((key, index) => ({ key, label: labels[index], revision: historyStart + offset + 1 }))),
    (change) => change.key);
  const omittedSampleKeys = new Set(data.omittedSampleKeys);
  const entries = new Map();
  const conflicts = new Map();
  const isBlind = (card) => card.prediction === undefined;
  let isPersistent = true;

  function useStorage(action) {
    try {
      action(localStorage);
    } catch {
      isPersistent = false;
      getElement("no-storage").hidden = false;
    }
  }

  // Compare an entry with the labels that the run received after it was created.
  function checkHistory(entry, card) {
    if (entry.revision < historyStart && (!card || card.label !== undefined)) {
      return card?.label === entry.label ? "imported" : "unverified";
    }
    const changes = (changesByKey.get(entry.key) ?? []).filter((change) => change.revision > entry.revision);
    if (!changes.length) return "pending";
    let importedCount = 0;
    let isLastOwn = false;
    for (const { label } of changes) {
      const index = entry.exported.indexOf(label, importedCount);
      isLastOwn = index >= 0;
      if (isLastOwn) importedCount = index + 1;
    }
    const isInRun = entry.label === null || entry.label === changes.at(-1).label;
    if (isInRun || (entry.isSaved && importedCount === entry.exported.length)) return "imported";
    return isLastOwn ? "pending" : "superseded";
  }

  // Return "pending" for a label to show and save, "imported", or the reason to do neither.
  function getStatus(id, entry) {
    if (entry.importedAt <= data.revision) return "imported";
    const card = cardsById.get(id);
    const [[count, names], [ownCount, ownNames]] = [entry.classes, data.classes];
    if (count !== ownCount || (names && ownNames && names !== ownNames)) return "otherClasses";
    if (card && card.key !== entry.key) return "otherInput";
    const status = checkHistory(entry, card);
    if (status !== "pending") return status;
    if (!card && entry.inputs !== data.inputs) return "otherPool";
    const isInSample = card ? isBlind(card) : omittedSampleKeys.has(entry.key);
    return isInSample && !entry.isBlind ? "notBlind" : "pending";
  }

  function writeEntry(id, entry) {
    useStorage((storage) => {
      if (entry) storage.setItem(prefix + id, JSON.stringify(entry));
      else storage.removeItem(prefix + id);
    });
  }

  function putEntry(id, entry) {
    conflicts.delete(id);
    if (entry) entries.set(id, entry);
    else entries.delete(id);
    writeEntry(id, entry);
  }

  // An older report may still be open. It shows this label, but must not save it again.
  function retireEntry(id, entry) {
    if (entry.importedAt === undefined) writeEntry(id, { ...entry, importedAt: data.revision });
    else if (Date.now() - entry.time > IMPORTED_RETENTION_MS) writeEntry(id, undefined);
  }

  function loadEntries() {
    if (!isPersistent) return;  // the entries in memory are the only copy
    useStorage((storage) => {
      const keys = Object.keys(storage).filter((key) => key.startsWith(prefix));
      entries.clear();
      conflicts.clear();
      for (const key of keys) {
        const [id, entry] = [key.slice(prefix.length), JSON.parse(storage.getItem(key))];
        const status = getStatus(id, entry);
        if (status === "pending") entries.set(id, entry);
        else if (status === "imported") retireEntry(id, entry);
        else if (entry.label !== null) conflicts.set(id, { entry, status });
      }
    });
  }

  const createContext = () => ({ inputs: data.inputs, classes: data.classes, isSaved: false, time: Date.now() });

  // An undefined `label` restores the run's own, if it has one.
  function setLabel(card, label) {
    const { revision = data.revision, exported = [] } = entries.get(card.id) ?? {};
    if (label === undefined && conflicts.has(card.id)) return;
    const entry = { ...createContext(), key: card.key, cell: card.cell, isBlind: isBlind(card), revision, exported };
    const isNeeded = exported.length || (label !== undefined && label !== card.label);
    putEntry(card.id, isNeeded ? { ...entry, label: label ?? card.label ?? null } : undefined);
  }

  function resolveConflict(id, isAccepted) {
    const { entry } = conflicts.get(id);
    const key = cardsById.get(id)?.key ?? entry.key;
    putEntry(id, isAccepted ? { ...entry, ...createContext(), key, revision: data.revision, exported: [] } : undefined);
    loadEntries();
  }

  const listExportable = () => [...entries].filter(([, entry]) => entry.label !== null && entry.importedAt === undefined);
  const countUnsaved = () => listExportable().filter(([, entry]) => !entry.isSaved).length;

  function saveCsv() {
    const quoteCell = (cell) => (/[",;\t\r\n]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
    const exportable = listExportable();
    const rows = exportable.map(([id, { cell, label }]) => [cell ?? id, data.cells.at(label)].map(quoteCell).join(","));
    const text = ["id,label", ...rows, ""].join("\r\n");
    const byteOrderMark = /[^\0-\x7f]/.test(text) ? "\ufeff" : "";  // Excel needs it to read UTF-8
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([byteOrderMark, text], { type: "text/csv" }));
    // A new name each time, or the browser would rename the file and the older one be imported.
    link.download = `labels-${new Date().toISOString().replace(/\D/g, "").slice(0, 14)}.csv`;
    link.click();
    for (const [id, entry] of exportable) {
      if (!entry.isSaved) putEntry(id, { ...entry, isSaved: true, exported: [...entry.exported, entry.label] });
    }
    return link.download;
  }

  addEventListener("beforeunload", (event) => {
    if (!isPersistent && countUnsaved()) event.preventDefault();
  });
  loadEntries();
  return {
    conflicts, loadEntries, setLabel, resolveConflict, saveCsv, countUnsaved, isBlind,
    countExportable: () => listExportable().length,
    countWithoutCard: () => listExportable().filter(([id]) => !cardsById.has(id)).length,
    getLabel: (card) => entries.get(card.id)?.label ?? card.label,
  };
})();
