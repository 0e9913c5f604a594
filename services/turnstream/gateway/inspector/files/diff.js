// The lines in which two texts differ.

const MAX_CELLS = 1_000_000; // Past it, all between the first and the last difference counts as replaced.
const CONTEXT_LINES = 2;

const marked = (mark, lines) => lines.map((text) => ({ mark, text }));

/** Lines with the `mark` "+", "-" or " ". One with the mark "…" stands for unchanged ones that are left out. */
export function diff(before, after) {
  const [old, now] = [before, after].map((text) => text.match(/[^\n]*\n|[^\n]+/g) ?? []);
  const shortest = Math.min(old.length, now.length);
  let [start, end] = [0, 0];
  while (start < shortest && old[start] === now[start]) start += 1;
  while (start + end < shortest && old.at(-1 - end) === now.at(-1 - end)) end += 1;
  const lines = [
    ...marked(" ", old.slice(0, start)),
    ...align(old.slice(start, old.length - end), now.slice(start, now.length - end)),
    ...marked(" ", old.slice(old.length - end)),
  ];
  const isShown = lines.map((_, at) =>
    lines.slice(Math.max(0, at - CONTEXT_LINES), at + CONTEXT_LINES + 1).some(({ mark }) => mark !== " "),
  );
  return lines.flatMap((line, at) => (isShown[at] ? line : at === 0 || isShown[at - 1] ? { mark: "…", text: "" } : []));
}

/** By their longest common subsequence. `common[i][j]` is its length for the lines from `i` and from `j` on. */
function align(old, now) {
  const lines = [];
  let [i, j] = [0, 0];
  if (old.length * now.length <= MAX_CELLS) {
    const common = Array.from({ length: old.length + 1 }, () => new Uint16Array(now.length + 1));
    for (let a = old.length - 1; a >= 0; a--) {
      for (let b = now.length - 1; b >= 0; b--) {
        common[a][b] = old[a] === now[b] ? common[a + 1][b + 1] + 1 : Math.max(common[a + 1][b], common[a][b + 1]);
      }
    }
    while (i < old.length && j < now.length) {
      const mark = old[i] === now[j] ? " " : common[i + 1][j] >= common[i][j + 1] ? "-" : "+";
      lines.push({ mark, text: mark === "+" ? now[j] : old[i] });
      if (mark !== "+") i += 1;
      if (mark !== "-") j += 1;
    }
  }
  return [...lines, ...marked("-", old.slice(i)), ...marked("+", now.slice(j))];
}
