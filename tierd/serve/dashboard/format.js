// Numbers as people read them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

function rounded(value) {
  return String(Number(value.toPrecision(value < 1000 ? 3 : 4)));
}

export function size(bytes) {
  const power = Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${power ? rounded(bytes / 1024 ** power) : Math.round(bytes)} ${UNITS[power]}`;
}

export const speed = (bytes) => `${size(bytes)}/s`;
export const percent = (share) => `${Math.round(100 * share)}%`;

export function duration(seconds) {
  if (seconds >= 120) return `${Math.round(seconds / 60)} min`;
  return seconds && seconds < 1 ? `${rounded(1000 * seconds)} ms` : `${rounded(seconds)} s`;
}
