"""Each optimizer object is compiled once, so tests share these where they can."""

import optax

SGD, ADAGRAD, ADAM = optax.sgd(1.0), optax.adagrad(0.1), optax.adam(0.05)
