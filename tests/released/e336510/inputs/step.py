import jax

arguments = (jax.ShapeDtypeStruct((64, 64), "float32"),)
step = jax.jit(lambda w: w @ w)
