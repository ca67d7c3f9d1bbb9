/** Lists the files that are chosen or dropped. */

/** @typedef {{path: string, file: File}} Given paths are kept, since a rank's number is often only in its folder's name */

/** @param {File} file @returns {Given} */
export const asGiven = (file) => ({ path: file.webkitRelativePath || file.name, file });

/** @param {"multiple" | "webkitdirectory"} kind @param {(files: Given[]) => void} onChosen */
export function chooseFiles(kind, onChosen) {
  const input = Object.assign(document.createElement("input"), { type: "file", [kind]: true });
  input.onchange = () => onChosen([...(input.files ?? [])].map(asGiven));
  input.click();
}

/** @param {FileSystemEntry} entry @returns {Promise<Given[]>} */
async function filesBelow(entry) {
  if (entry.isFile) {
    const leaf = /** @type {FileSystemFileEntry} */ (entry);
    const file = await new Promise((resolve, reject) => leaf.file(resolve, reject));
    return [{ path: entry.fullPath.slice(1), file }];
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  const found = [];
  for (;;) {
    /** @type {FileSystemEntry[]} */
    const some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (some.length === 0) return found.flat();
    found.push(...(await Promise.all(some.map(filesBelow))));
  }
}

/** @param {DataTransfer} transfer */
export async function droppedFiles(transfer) {
  const lists = [...transfer.items].map((item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    return entry ? filesBelow(entry) : file ? [asGiven(file)] : [];
  });
  return (await Promise.all(lists)).flat();
}

/** The one folder that was given, to name the job after. @param {Given[]} files */
export function folderOf(files) {
  const folders = new Set(files.map(({ path }) => (path.includes("/") ? path.split("/")[0] : "")));
  const [folder] = folders;
  // The server refuses a name that is too long or cannot be printed.
  return folders.size === 1 && /^[\p{L}\p{N}\p{P}\p{S} ]{1,200}$/u.test(folder) ? folder : null;
}
