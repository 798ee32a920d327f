// A sweep's speed against PSNR. Each point carries the number of its row.

const [WIDTH, HEIGHT] = [600, 190];
const [LEFT, TOP, RIGHT, BOTTOM] = [52, 12, 586, 154];
// In dB. A closer video looks the same, and would squeeze the other points.
const CLOSEST = 60;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function ticks(low, high, step) {
  const first = Math.floor(low / step);
  return Array.from({ length: Math.max(Math.ceil(high / step) - first, 1) + 1 }, (_, index) => (first + index) * step);
}

export function chart({ rows, recommended }) {
  const points = [...rows.entries()].filter(([, row]) => row.psnr !== null);
  if (!points.length) return null;
  const floor = recommended?.floors.psnr;
  const psnrs = [...points.map(([, row]) => row.psnr), floor ?? []].flat().map((psnr) => Math.min(psnr, CLOSEST));
  const speeds = [1, ...points.map(([, row]) => row.speed_up)];
  const across = ticks(Math.min(...speeds), Math.max(...speeds), Math.ceil(Math.max(...speeds) / 4) / 2);
  const up = ticks(Math.min(...psnrs), Math.max(...psnrs), Math.max(...psnrs) - Math.min(...psnrs) > 25 ? 10 : 5);
  const x = (speed) => LEFT + ((RIGHT - LEFT) * (speed - across[0])) / (across.at(-1) - across[0]);
  const y = (psnr) => BOTTOM - ((BOTTOM - TOP) * (psnr - up[0])) / (up.at(-1) - up[0]);
  const text = (at, down, words, anchor = "middle") => shape("text", { x: at, y: down, "text-anchor": anchor }, words);
  const level = (psnr, kind) => shape("line", { x1: LEFT, x2: RIGHT, y1: y(psnr), y2: y(psnr), class: kind });
  const point = ([number, row]) =>
    shape(
      "g",
      { transform: `translate(${x(row.speed_up)} ${y(Math.min(row.psnr, CLOSEST))})`, class: number === recommended?.row ? "point best" : "point" },
      shape("title", {}, row.label),
      shape("circle", { r: 8 }),
      text(0, 4, number),
    );
  return shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Speed against PSNR, as in the table" },
    ...across.flatMap((speed) => [shape("line", { x1: x(speed), x2: x(speed), y1: TOP, y2: BOTTOM }), text(x(speed), BOTTOM + 16, `${speed}x`)]),
    ...up.flatMap((psnr) => [level(psnr, ""), text(LEFT - 10, y(psnr) + 4, `${psnr} dB`, "end")]),
    ...(floor ? [level(floor, "floor")] : []),
    text((LEFT + RIGHT) / 2, HEIGHT - 4, "Faster to the right, and closer to the first render at the top"),
    ...points.map(point),
  );
}
