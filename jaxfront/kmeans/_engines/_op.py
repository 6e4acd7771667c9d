"""KMeans as `jaxfront._core._dispatch` knows it."""

from jaxfront._core._dispatch import Op


def _self_check() -> None:
    from jaxfront.kmeans._engines.pallas import _check as _pallas_check
    from jaxfront.kmeans._engines.pallas import _ops as _pallas

    _pallas_check.check(_pallas.target_of("pallas"))


ASSIGNMENT = Op("KMeans", _self_check)
