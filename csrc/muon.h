// Muon's two formulas of fused_dist_adam/kernels/interface.py, shared by the CPU and CUDA kernels. adam.h describes tiles.
#pragma once

#include "adam.h"

namespace fda {

template <class Tile>
FDA_INLINE void muon_tile(const Tile& tile, Format format, const Fragment& fragment, const void* grad, const Coefficients& c) {
  float g[Tile::kCapacity], x[Tile::kCapacity];
  load(tile, grad, format.grad(), g);
  if (format.formula() == kMomentum) {
    const Moment<Tile> momentum{tile, format, fragment, fragment.exp_avg, 0};
    momentum.read(x);
    for (int i = 0; i < tile.size(); ++i) {
      const float scaled = g[i] * c.grad_scale;
      x[i] = x[i] + (scaled - x[i]) * c.one_minus_beta1;
      g[i] = x[i] + (scaled - x[i]) * c.one_minus_beta2;
    }
    momentum.write(x, Noise(fragment, tile.start, c));
    store(tile, fragment.param, kBfloat16, g);
  } else {
    load(tile, fragment.param, format.param(), x);
    extend_weights(tile, format, fragment.master, x);
    for (int i = 0; i < tile.size(); ++i) x[i] = x[i] * c.decay - c.step_size * g[i];
    store_weights(tile, format, fragment, x);
  }
}

}  // namespace fda
