"""KMeans as `jaxfront._dispatch` knows it."""

from jaxfront._dispatch import Op


def _self_check() -> None:
    from jaxfront.kmeans import _pallas, _pallas_check

    _pallas_check.check(_pallas.target_of("pallas"))


ASSIGNMENT = Op("KMeans", _self_check)
