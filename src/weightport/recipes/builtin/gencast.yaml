version: 1
description: DeepMind's GenCast (or GraphCast) npz, whose keys are joined by colons, to a Haiku tree with its configs.
convention: haiku
params:
  configs: {default: true, help: "if false, the result is the parameters alone, as `apply` takes them"}
lists: true
rules:
  - {from: "params:{module}:{leaf}", to: "params.{module}.{leaf}", when: configs}
  - {from: "params:{module}:{leaf}", to: "{module}.{leaf}", when: not configs}
  - {drop: ["{name}_config:{rest...}", description, license], when: not configs, optional: true}
  - {from: "{name}_config:{key}:{item}", to: "{name}_config.{key}.{item}", optional: true}
  - {from: "{name}_config:{key}", to: "{name}_config.{key}", optional: true}
  - {from: [description, license], optional: true}
