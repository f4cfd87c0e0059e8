// Line charts of the last five minutes at most. A point is `[time, value]`, and null is a gap.

import { h, duration } from './dom.js';

export const WINDOW = 300_000;

/** The next round number, so that the axis reads well. */
function roundUp(value) {
  if (value <= 0) return 0;
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value * 0.999999);
}

function scaleOf(series, leastTop) {
  const points = series.flatMap((each) => each.points);
  const values = points.map(([, value]) => value ?? 0);
  const end = Math.max(0, ...points.map(([time]) => time));
  const start = Math.min(end - 10_000, ...points.map(([time]) => time));
  const bottom = -roundUp(-Math.min(0, ...values));
  const top = Math.max(roundUp(Math.max(0, ...values)), leastTop, -bottom);
  const low = bottom < 0 ? -top : 0;
  return {
    start, end, top, low,
    x: (time) => (100 * (time - start) / (end - start)).toFixed(2),
    y: (value) => (100 - 100 * (value - low) / (top - low)).toFixed(2),
  };
}

function paths({ points, colour }, { x, y }) {
  const runs = [[]];
  for (const point of points) {
    if (point[1] == null) runs.push([]);
    else runs.at(-1).push(point);
  }
  const drawn = runs.filter((run) => run.length);
  const line = (run) => `M${run.map(([time, value]) => `${x(time)},${y(value)}`).join('L')}h0`;
  const area = (run) => `${line(run)}V${y(0)}H${x(run[0][0])}Z`;
  return [
    h(`path.area.${colour}`, { d: drawn.map(area).join('') }),
    h(`path.line.${colour}`, { d: drawn.map(line).join('') }),
  ];
}

const canvas = (attributes, ...children) =>
  h('svg', { viewBox: '0 0 100 100', preserveAspectRatio: 'none', ...attributes }, ...children);

export function sparkline(points, colour) {
  const series = { points: points.slice(-40), colour };
  return canvas({ class: 'spark', 'aria-hidden': 'true' }, paths(series, scaleOf([series], 1)));
}

/** How far along the charts the pointer is. All of them show that moment. */
let pointer = null;

function point(event) {
  const box = event.currentTarget.getBoundingClientRect();
  pointer = event.type === 'pointerleave' ? null : (event.clientX - box.left) / box.width;
  dispatchEvent(new Event('redraw'));
}

export function chart({ title, scope, series, format, leastTop = 2 }) {
  const scale = scaleOf(series, leastTop);
  const { start, end, top, low } = scale;
  const moment = start + (pointer ?? 1) * (end - start);
  const nearest = (points) => points.findLast(([time]) => time <= moment + 1000) ?? [moment, null];
  const legend = series.map(({ label, colour, points }) => {
    const value = nearest(points)[1];
    return h('div', {}, h('strong', {}, value == null ? '–' : format(value)), h(`span.key.${colour}`, {}, label));
  });
  const cursor = scale.x(nearest(series[0].points)[0]);
  const ago = (time) => (end - time < 1000 ? 'now' : `${duration(Math.round((end - time) / 1000))} ago`);
  return h('figure.card.chart', {},
    h('figcaption', {}, h('h2', {}, title), h('span.note', {}, scope)),
    h('div.legend', {}, legend),
    h('div.plot', {},
      h('div.y-axis', { 'aria-hidden': 'true' }, [top, (top + low) / 2, low].map((value) => h('span', {}, format(value)))),
      canvas({ role: 'img', 'aria-label': `${title} over time`, onpointermove: point, onpointerleave: point },
        [0, 50, 100].map((y) => h('line.grid', { x1: 0, x2: 100, y1: y, y2: y })),
        series.map((each) => paths(each, scale)),
        pointer != null && h('line.cursor', { x1: cursor, x2: cursor, y1: 0, y2: 100 })),
      h('div.x-axis', {}, h('span', {}, ago(start)), h('span', {}, ago(moment)))));
}
