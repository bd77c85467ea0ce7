// The API's answers, as far as the dashboard reads them. proto/rumor/v1 explains the fields.

/**
 * @typedef {{axes: string[], dims: number[]}} Grid
 * @typedef {{algorithm: string, lockStep: boolean, usesGraph: boolean, overlaps: boolean}} Traits
 * @typedef {{algorithms: Traits[], wires: string[]}} Choices
 * @typedef {{algorithm: string, wire: string, every?: number, fragments?: number,
 *   staleness?: number, group?: {size: number}, outer?: {kind: string}}} Sync
 * @typedef {{host: string, ranks: number[], bytesPerSecond: number, roundTripSeconds: number,
 *   slow: boolean}} HostLink
 * @typedef {{inForce: Sync, automatic: boolean, reason: string, expectedStepSeconds: number,
 *   links: HostLink[]}} SyncStatus
 * @typedef {{donors: number[], doneBytes: number, totalBytes: number, secondsLeft?: number}} Heal
 * @typedef {{workers: number, grid: Grid, sync: Sync, model?: object,
 *   launch?: object, output: string}} Spec
 * @typedef {{step: number, live: number, loss?: number, stepsPerSecond: number, waitShare: number,
 *   disagreement: number}} Figures
 * @typedef {Figures & {time: number, epoch: number, lr: number,
 *   values: {name: string, value: number}[]}} Point
 * @typedef {{name: string, state: string, reason: string, backend: string, createTime: number,
 *   spec: Spec, progress: Figures & {totalSteps: number}, epoch: number, result: Result,
 *   traits: Traits, sync: SyncStatus}} Job
 * @typedef {{loss: number, accuracy: number, disagreement: number, scoredOn: string, model: string,
 *   modelHost: string, samples?: number, plannedSamples?: number, replicaSteps?: number,
 *   plannedReplicaSteps?: number, resumedStep?: number, rewinds: number, workersLost?: number,
 *   workersFinished: number, ranksNeverJoined: number, ranksNotReplaced: number}} Result
 * @typedef {{rank: number, state: string, host: string, pid: number, step: number, round: number,
 *   detail: string, stepsPerSecond: number, sentBytesPerSecond: number, waitShare: number,
 *   disagreement: number, values: {name: string, value: number | string}[], heal?: Heal}} Worker
 * @typedef {{id: number, time: number, kind: string, epoch: number, ranks: number[],
 *   message: string, processId: string, detail: string}} JobEvent
 * @typedef {{processId: string, revision: number, rank?: number, host: string, pid: number,
 *   time: number, output: string, earlierLines: string, traceback: string, cause: string,
 *   failed: boolean, exited: boolean}} Log
 * @typedef {{number: number, time: number, purpose: string, nodes: number}} Epoch
 * @typedef {{configured: number, ranks: number[]}} NodeRanks
 * @typedef {{graph: string, epoch: number, nodes: number, period: number, contraction: number,
 *   passive: number[], members: NodeRanks[], absent: NodeRanks[], traits: Traits,
 *   rounds: {edges: {src: number, dst: number, weight: number}[]}[],
 *   traffic: {src: number, dst: number, bytes: number, waitSeconds: number,
 *   bytesPerSecond?: number, roundTripSeconds?: number, route: string}[]}} Topology
 * @typedef {{id: number, kind: string, stage: number, parallel: string, operators: string[],
 *   ranks: number[]}} Chain
 * @typedef {{warnings: string[], parameters: number, nodeBytes: number, allreduceBytes: number,
 *   bytesPerParameter: {betweenNodes: number, allreduce: number}, chains: Chain[],
 *   connections: {src: number, dst: number, kind: string, combine: string, distribute: string}[],
 *   ranks: {memory: {total: number}}[]}} Plan
 */

/**
 * A page of the dashboard. `refresh` is called again and again while it is shown, and `show`
 * whenever the link's parameters change.
 * @typedef {{title: string, element: Element, refresh?: () => Promise<void>, show?: () => void,
 *   close?: () => void}} Page
 */

export {};
