"""A batch, from the user's ids to the gradients of its rows. Nothing here knows where rows are stored.

On the way in, `_query` checks the ids and copies them into keys, and `_distinct` deduplicates those. `_batch`
is what the user gets back, whose methods `_segments` and `_bags` implement. On the way out, `_serials` and
`_gradients` check an update and add its gradients up by key.
"""

__all__: list[str] = []
