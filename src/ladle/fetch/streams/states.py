"""Picks the `StreamState` that suits a stream, or a mix with streams."""

from ladle.fetch.streams.stream_state import StreamState, WholeState
from ladle.sources.combine.mix import Mix
from ladle.sources.stream import Stream, stream_spec


def state_for(stream: Stream | Mix, *, borrows: bool = False) -> StreamState:
    """Return a new state. `borrows` says that the stream belongs to another loader."""
    if isinstance(stream, Mix):
        from ladle.fetch.streams.mix_state import MixState

        return MixState(stream, borrows=borrows)
    if (parts := stream_spec(stream).parts) is None:
        return WholeState(stream, borrows=borrows)
    from ladle.fetch.streams.parts_state import PartsState

    return PartsState(stream, parts, borrows=borrows)
