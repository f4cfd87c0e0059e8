// Queues and subscribers, with charts of all of them or of one.

import { post } from './api.js';
import { chart, sparkline } from './charts.js';
import { act, confirmed, counted, duration, empty, h, heading, link, short, table, whole } from './dom.js';

const sum = (items, value) => items.reduce((total, item) => total + (value(item) ?? 0), 0);
const waitingOf = (line) => (line.shared ?? line.local).waiting;
const deferredOf = (line) => (line.shared ?? line.local).deferred;
const runningOf = (line) => line.local?.running ?? line.shared.claimed;

/** The series of some lines, taken together. */
function seriesOf(history, lines) {
  const total = (sample, field) => sum(lines, (line) => sample.local[line.name]?.[field]);
  // Over a few samples, or a quiet line would be all spikes and gaps.
  const steps = (value) =>
    history.slice(1).map((sample, index) => [sample.at, value(sample, history[Math.max(0, index - 2)])]);
  const growth = (field, now, then) => Math.max(0, total(now, field) - total(then, field));
  const seconds = (now, then) => (now.at - then.at) / 1000;
  const depthAt = (sample) => (!sample.shared && lines.some((line) => line.shared) ? null
    : sum(lines, (line) => (line.shared ? sample.shared[line.name] : sample.local[line.name]?.waiting)));
  const netChange = (now) => {
    // A large store is counted seldom, so this looks further back.
    const then = history.find((sample) => sample.at >= now.at - 30_000 && depthAt(sample) != null);
    return depthAt(now) == null || then === now ? null : (depthAt(now) - depthAt(then)) / seconds(now, then);
  };
  return {
    rate: (field) => steps((now, then) => growth(field, now, then) / seconds(now, then)),
    mean: (time, count) => steps((now, then) =>
      (growth(count, now, then) ? growth(time, now, then) / growth(count, now, then) : null)),
    depth: () => steps(depthAt),
    change: () => steps(netChange),
    dead: () => steps((sample) => sample.dead_letters),
  };
}

function charts(history, lines) {
  const series = seriesOf(history, lines);
  const depth = chart({
    title: 'Depth', scope: lines.some((line) => line.shared) ? 'all processes' : 'this process', format: short,
    series: [{ label: 'waiting', colour: 'blue', points: series.depth() }],
  });
  // Other processes' counters are out of reach. Only what they leave in the store can be shown.
  if (!lines.some((line) => line.local)) {
    return [depth, chart({
      title: 'Net change in depth', scope: 'arrivals less completions', format: (rate) => `${rate > 0 ? '+' : ''}${short(rate)}/s`,
      series: [{ label: 'over 30 s', colour: 'amber', points: series.change() }],
    }), chart({
      title: 'Dead letters', scope: 'whole store', format: short,
      series: [{ label: 'kept', colour: 'red', points: series.dead() }],
    })];
  }
  return [chart({
    title: 'Throughput', scope: 'this process', format: (rate) => `${short(rate)}/s`,
    series: [
      { label: 'succeeded', colour: 'green', points: series.rate('succeeded') },
      { label: 'failed', colour: 'red', points: series.rate('failed') },
    ],
  }), depth, chart({
    title: 'Mean latency', scope: 'this process', format: duration, leastTop: 0.001,
    series: [
      { label: 'waiting', colour: 'amber', points: series.mean('wait_seconds', 'waits') },
      { label: 'running', colour: 'blue', points: series.mean('run_seconds', 'runs') },
    ],
  })];
}

export function stateOf(line) {
  const { local, shared } = line;
  const [text, kind] = shared?.retired ? ['Retired', '']
    : line.paused ? ['Paused', 'warn']
    : shared?.processes === 0 ? ['No process', 'bad']
    : !shared && line.kind !== 'schedule' && local.waiting >= local.capacity ? ['Full', 'bad']
    : runningOf(line) + waitingOf(line) > 0 ? ['Working', 'good']
    : ['Idle', ''];
  return h('span', { class: `pill ${kind}` }, text);
}

export function pauseButton({ name, paused }) {
  const verb = paused ? 'Resume' : 'Pause';
  const onclick = () => act(async () => {
    await post(verb.toLowerCase(), { name });
    return `${verb}d ${name}`;
  });
  return h('button', { onclick, 'aria-label': `${verb} ${name}` }, verb);
}

function retireButton({ name, shared }) {
  const onclick = () => act(async () => {
    const text = 'It gets no more events, and those that wait for it become dead letters.';
    if (!await confirmed(`Retire ${name}?`, text, 'Retire')) return null;
    return `Retired ${name}: ${counted((await post('retire', { name })).dead_letters, 'new dead letter')}`;
  });
  return shared?.processes === 0 && !shared.retired && h('button', { onclick, 'aria-label': `Retire ${name}` }, 'Retire');
}

export const deadLink = ({ name, dead_letters: count }) =>
  (count ? h('a.bad', { href: link('dead-letters', { subscriber: name }) }, whole(count)) : figure(0));

const figure = (number) => h('span', { class: number ? null : 'faint' }, whole(number));

function row(history, line) {
  const { name, kind, local, shared } = line;
  const series = seriesOf(history.slice(-44), [line]);
  const rate = series.rate('succeeded');
  const run = series.mean('run_seconds', 'runs').findLast(([, value]) => value != null)?.[1];
  const about = shared ? `${shared.events.join(', ')} · ${shared.processes} process${shared.processes === 1 ? '' : 'es'}` : kind;
  const unknown = () => h('span.faint', {}, '–');
  return {
    key: name,
    cells: [
      [h('a.name', { href: link('overview', { name }), 'data-row': '' }, name), h('span.note', {}, about)],
      stateOf(line),
      local ? h('span.trend', {}, sparkline(rate, 'green'), h('span', {}, `${short(rate.at(-1)?.[1] ?? 0)}/s`)) : unknown(),
      h('span.trend', {}, sparkline(series.depth(), 'blue'), figure(waitingOf(line))),
      figure(deferredOf(line)),
      [figure(runningOf(line)), h('span.faint', {}, local ? ` / ${whole(local.concurrency)}` : ' claimed')],
      run == null ? unknown() : duration(run),
      kind === 'queue' ? unknown() : deadLink(line),
      h('div.actions', {}, retireButton(line), !shared?.retired && pauseButton(line)),
    ],
  };
}

const COLUMNS = [
  ['Name', 'lead'], ['State', 'state'], ['Throughput', 'number'], ['Waiting', 'number'], ['Deferred', 'number'],
  ['Running', 'number'], ['Run time', 'number'], ['Dead', 'number'], ['', 'buttons'],
];

/** Without the columns that only a process that runs the work can fill. */
function storeTable(rows) {
  const isKnown = (_, index) => !['Throughput', 'Run time'].includes(COLUMNS[index][0]);
  return table(COLUMNS.filter(isKnown), rows.map(({ key, cells }) => ({ key, cells: cells.filter(isKnown) })));
}

/** A process that only watches a store has a default queue too, which would be noise. */
function linesOf({ lines }) {
  const isUnused = (line) => line.name === 'default' && line.local?.counts.accepted === 0 && !line.paused;
  const onlyWatches = lines.some((line) => line.shared) && lines.every((line) => !line.local || isUnused(line));
  return onlyWatches ? lines.filter((line) => !line.local) : lines;
}

export const overview = {
  title: 'Overview',
  view({ status, history, query }) {
    const all = linesOf(status);
    const lines = query.name ? all.filter((line) => line.name === query.name) : all;
    const listed = query.name ? lines : lines.filter((line) => line.kind !== 'schedule');
    const dead = query.name ? sum(lines, (line) => line.dead_letters) : status.dead_letters;
    const runsHere = lines.some((line) => line.local);
    const rows = listed.map((line) => row(history, line));
    const tile = (label, value, href, kind) =>
      h(href ? 'a.card.tile' : 'div.card.tile', { href }, h('span.note', {}, label), h('strong', { class: kind }, whole(value)));
    const age = status.age_seconds > 5 ? ` The store was counted ${duration(Math.round(status.age_seconds))} ago.` : '';
    const note = lines.some((line) => line.shared)
      ? `Waiting, deferred and dead work is counted across all processes.${age}`
      : 'Queues and subscribers in this process.';
    return [
      heading(query.name ?? 'Overview', note, query.name && h('a.button', { href: link('overview') }, 'Show all')),
      h('div.tiles', {},
        tile('Waiting', sum(lines, waitingOf)),
        runsHere ? tile('Running', sum(lines, (line) => line.local?.running), link('running'))
          : tile('Claimed', sum(lines, runningOf)),
        tile('Deferred', sum(lines, deferredOf)),
        tile('Dead letters', dead, link('dead-letters', { subscriber: query.name }), dead ? 'bad' : null)),
      h('div.charts', {}, charts(history, lines)),
      h('section.card', {}, !rows.length ? empty('Nothing here', 'There is no such queue or subscriber.')
        : runsHere ? table(COLUMNS, rows) : storeTable(rows)),
    ];
  },
};
