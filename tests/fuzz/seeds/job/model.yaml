name: a
workers: 8
grid: {axes: [data, pipe, model], dims: [2, 2, 2]}
sync: {every: 2, wire: bf16, outer: {kind: nesterov}}
optimizer: {kind: adamw, lr: 2e-3, overrides: [{match: "*.bias", weightDecay: 0}]}
model:
  ops:
    - &fc {name: f, kind: linear, inputs: [x], features: 5, parallel: model, stage: 0}
    - {name: a, kind: gelu, inputs: [f]}
    - {<<: *fc, name: g, inputs: [a], parallel: data, stage: 1}
    - {name: l, kind: cross-entropy, inputs: [g, y]}
data: {train: {x: /x, y: /y}, features: 3, shuffle: no}
train: {steps: 10, batch: 4, microBatches: 2}
