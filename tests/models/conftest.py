from tests.unoptimised import unoptimised  # noqa: F401
