export interface Line {
  /** The lines of one group have one colour. */
  group: string;
  isBaseline: boolean;
  points: [heapMib: number, ms: number][];
}

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [720, 380, 60, 470, 40, 330];
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"];
const GRID_MS = 100;

/** Resume time against memory, as SVG. */
export function plot(lines: Line[]): string {
  const points = lines.flatMap((line) => line.points);
  const heaps = [...new Set(points.map(([mib]) => mib))];
  const steps = Math.ceil(Math.max(...points.map(([, ms]) => ms)) / GRID_MS);
  const x = (mib: number) => Math.round(LEFT + ((RIGHT - LEFT) * mib) / Math.max(...heaps));
  const y = (ms: number) => Math.round(BOTTOM - ((BOTTOM - TOP) * ms) / (steps * GRID_MS));
  const text = (atX: number, atY: number, anchor: string, words: string | number) =>
    `<text x="${atX}" y="${atY}" text-anchor="${anchor}">${words}</text>`;
  const groups = [...new Set(lines.map(({ group }) => group))];

  const grid = Array.from({ length: steps + 1 }, (_, n) => n * GRID_MS).map(
    (ms) =>
      `<path d="M${LEFT} ${y(ms)}H${RIGHT}" stroke="#ddd"/>${text(LEFT - 8, y(ms) + 4, "end", ms)}`,
  );
  const drawn = lines.flatMap(({ group, isBaseline, points }, n) => {
    const colour = COLOURS[groups.indexOf(group)];
    const pen = `fill="none" stroke="${colour}" stroke-width="2" stroke-dasharray="${isBaseline ? "5 4" : "none"}"`;
    const legendY = TOP + 22 * n;
    return [
      `<polyline points="${points.map(([mib, ms]) => `${x(mib)},${y(ms)}`).join(" ")}" ${pen}/>`,
      ...points.map(([mib, ms]) => `<circle cx="${x(mib)}" cy="${y(ms)}" r="3" fill="${colour}"/>`),
      `<path d="M${RIGHT + 16} ${legendY}h26" ${pen}/>`,
      text(RIGHT + 48, legendY + 4, "start", `${group}, ${isBaseline ? "by hand" : "Barista"}`),
    ];
  });
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${HEIGHT}" font-family="sans-serif" font-size="13">`,
    "<title>Resume time against memory</title>",
    `<rect width="${WIDTH}" height="${HEIGHT}" fill="#fff"/>`,
    text(LEFT, 22, "start", "Resume to first reply, median in ms, warm page cache"),
    ...grid,
    ...heaps.map((mib) => text(x(mib), BOTTOM + 18, "middle", mib)),
    text((LEFT + RIGHT) / 2, BOTTOM + 40, "middle", "Heap, MiB"),
    ...drawn,
    "</svg>\n",
  ].join("\n");
}
