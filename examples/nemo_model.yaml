width: 64
optim:
  name: distributed_fused_adam
  distributed_size: 2
  lr: 1e-2
  betas: [0.9, 0.95]
  weight_decay: 0.01
  sched:
    name: CosineAnnealing
    warmup_steps: 5
