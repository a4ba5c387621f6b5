"""What has been learnt of a stream: the lengths of its passes, and its own states."""

from typing import Any

from ladle._checks import whole
from ladle._errors import StateError
from ladle.fetch.ownership import private_copy
from ladle.plan.plan import Plan
from ladle.sources.stream import Stream


class Bookmarks:
    """What is known of a stream. Unlike a tape, it outlasts a jump of the cursor."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.lengths: dict[int, int] = {}
        self.snapshots: dict[tuple[int, int], Any] = {}  # by pass and item

    def __copy__(self) -> "Bookmarks":
        twin = Bookmarks(self.stream)
        twin.lengths, twin.snapshots = self.lengths, dict(self.snapshots)
        return twin

    def latest(self, pass_index: int, number: int) -> tuple[int, Any]:
        """Return the last snapshot at or before an item, or (0, None)."""
        found = [
            key for key in list(self.snapshots) if (pass_index, 0) <= key <= (pass_index, number)
        ]
        return (max(found)[1], self.snapshots[max(found)]) if found else (0, None)

    def save(self, plan: Plan) -> dict[str, Any]:
        _, _, pass_index, position, _ = plan.place
        number, state = self.latest(pass_index, plan.timeline.oldest_id(pass_index, position))
        return {"item": number, "state": private_copy(state)}

    def load(self, plan: Plan, saved: Any) -> None:
        try:
            snapshots = {(plan.place.pass_index, whole("item", saved["item"], 0)): saved["state"]}
        except (KeyError, TypeError, ValueError) as error:
            raise StateError(
                f"The state is damaged: its 'stream' is {saved!r}. Load an earlier checkpoint."
            ) from error
        self.snapshots = snapshots
